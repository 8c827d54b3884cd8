import { defineConfig } from "@playwright/test";
import { launchOptions } from "./scripts/chromium.js";

// Without a GPU, every kernel is compiled for the processor, which takes most of the time.
export default defineConfig({
  testDir: "test",
  reporter: "list",
  forbidOnly: true,
  fullyParallel: true,
  workers: 2,
  timeout: 300_000,
  expect: { timeout: 60_000 },
  use: { launchOptions, locale: "en-US" },
});
