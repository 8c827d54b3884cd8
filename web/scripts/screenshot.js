// Takes docs/browser-demo.png.

import { chromium } from "@playwright/test";
import { launchOptions } from "./chromium.js";
import { serve } from "./serve.js";

const server = await serve(0);
const browser = await chromium.launch(launchOptions);
const page = await browser.newPage({
  viewport: { width: 1248, height: 1310 },
  colorScheme: "dark",
});
await page.goto(server.url);
await page.getByRole("button", { name: "Measure attention" }).click();
await page.getByText(/^\d+ formats/).waitFor({ timeout: 600_000 });
await page.locator("[aria-busy=true]").first().waitFor({ state: "detached" });
await page.getByRole("heading", { level: 1 }).scrollIntoViewIfNeeded();
await page.screenshot({ path: "../docs/browser-demo.png" });
await browser.close();
await server.close();
