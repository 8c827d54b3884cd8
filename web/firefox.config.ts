import { defineConfig } from "@playwright/test";
import config from "./playwright.config.js";

// The generated suite alone, in the installed Firefox, with WebGPU even without a GPU.
export default defineConfig({
  ...config,
  grep: /the generated suite/,
  use: {
    browserName: "firefox",
    channel: "moz-firefox",
    launchOptions: {
      executablePath: process.env.KVROPE_FIREFOX || "/usr/bin/firefox-esr",
      firefoxUserPrefs: {
        "dom.webgpu.enabled": true,
        "dom.webgpu.workers.enabled": true,
        "gfx.webgpu.ignore-blocklist": true,
      },
    },
  },
});
