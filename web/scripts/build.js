// Builds the static page into dist/.

import { cpSync, existsSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { build } from "esbuild";
import { buildWasm } from "./wasm.js";

const REPORTS = "../benches/reports";

/** The folder also holds other JSON, such as the comparison with other libraries. */
function projectReports() {
  const names = existsSync(REPORTS) ? readdirSync(REPORTS).sort() : [];
  return names
    .filter((name) => name.endsWith(".json"))
    .map((name) => JSON.parse(readFileSync(join(REPORTS, name), "utf8")))
    .filter((report) => report.format === "kvrope-bench");
}

buildWasm();
rmSync("dist", { recursive: true, force: true });
await build({
  entryPoints: { page: "src/main.tsx", worker: "src/engine/worker.ts", style: "style/main.css" },
  outdir: "dist",
  bundle: true,
  minify: true,
  format: "esm",
  target: "es2022",
  loader: { ".woff2": "file" },
});
cpSync("public", "dist", { recursive: true });
// The Library part links to the manual.
cpSync("../docs", "dist/docs", { recursive: true });
cpSync("../README.md", "dist/README.md");
cpSync("generated/engine_bg.wasm", "dist/engine_bg.wasm");
cpSync("node_modules/@fontsource-variable/inter/LICENSE", "dist/inter-license.txt");
writeFileSync("dist/reports.json", JSON.stringify(projectReports()));
console.log("Built the page in web/dist.");
