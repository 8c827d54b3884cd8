import { context } from "esbuild";

/**
 * Serves dist/ as plain files, on localhost because WebGPU needs that or HTTPS.
 * @param {number} port 0 takes any free one.
 */
export async function serve(port) {
  const server = await context({ logLevel: "silent" });
  const listening = await server.serve({ servedir: "dist", host: "127.0.0.1", port });
  return { url: `http://127.0.0.1:${listening.port}/`, close: () => server.dispose() };
}
