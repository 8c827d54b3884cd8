// Runs the built page's quick check in the installed Firefox, which Playwright can't drive.

import assert from "node:assert/strict";
import { launch } from "puppeteer-core";
import { serve } from "./serve.js";

const TALLY = 'output[aria-label="Generated suite"][aria-busy="false"]';

const server = await serve(0);
const browser = await launch({
  browser: "firefox",
  executablePath: process.env.KVROPE_FIREFOX || "/usr/bin/firefox-esr",
  // These give it WebGPU even without a GPU.
  extraPrefsFirefox: {
    "dom.webgpu.enabled": true,
    "dom.webgpu.workers.enabled": true,
    "gfx.webgpu.ignore-blocklist": true,
  },
  protocolTimeout: 0,
});
try {
  const page = await browser.newPage();
  page.setDefaultTimeout(1_200_000);
  /** @type {string[]} */
  const complaints = [];
  page.on("pageerror", (error) => complaints.push(String(error)));
  page.on("console", (message) => {
    if (["error", "warn"].includes(message.type())) complaints.push(message.text());
  });
  await page.goto(server.url);
  const adapter = await page.waitForSelector("[data-kind]");
  assert.notEqual(await adapter?.evaluate((one) => one.getAttribute("data-kind")), "cpu");
  await page.locator("button::-p-text(Run a quick check)").click();
  await page.waitForSelector(TALLY);
  const [tally, ...failures] = await page.$$eval(`${TALLY}, #check .failures li`, (all) =>
    all.map((one) => one.textContent),
  );
  console.log([tally, ...failures].join("\n"));
  assert.match(tally ?? "", /^[\d,]{3,} passed, 0 failed$/);
  assert.deepEqual(complaints, []);
} finally {
  await browser.close();
  await server.close();
}
