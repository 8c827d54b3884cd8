import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";

const NAMES = ["chromium", "chromium-browser", "google-chrome"];

function find() {
  const folders = (process.env.PATH ?? "").split(delimiter);
  const found = NAMES.flatMap((name) => folders.map((folder) => join(folder, name))).find(
    existsSync,
  );
  if (found) return found;
  throw new Error("No Chromium on the path: install one, or set KVROPE_CHROMIUM to its program.");
}

/** Playwright's launch options for the installed Chromium, with WebGPU even without a GPU. */
export const launchOptions = {
  executablePath: process.env.KVROPE_CHROMIUM || find(),
  args: [
    "--enable-unsafe-webgpu",
    // The shader then zeroes its workgroup memory itself, which SwiftShader compiles far sooner.
    "--disable-dawn-features=use_vulkan_zero_initialize_workgroup_memory_extension",
  ],
};
