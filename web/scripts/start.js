import { serve } from "./serve.js";

try {
  const { url } = await serve(Number(process.env.PORT || 8080));
  console.log(`Open ${url} (Ctrl+C stops the server).`);
} catch (error) {
  console.error(`Can't serve the page; set PORT to a free port. ${error}`);
  process.exit(1);
}
