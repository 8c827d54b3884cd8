import { readFileSync } from "node:fs";
import { gzipSync } from "node:zlib";
import { expect, test } from "./demo.js";

/** Runs in a worker, whose device is then lost at its next command. */
function loseDevice() {
  const create = GPUDevice.prototype.createCommandEncoder;
  GPUDevice.prototype.createCommandEncoder = function (descriptor) {
    this.destroy();
    return create.call(this, descriptor);
  };
}

test("the module is under 1 MB gzipped", () => {
  expect(gzipSync(readFileSync("dist/engine_bg.wasm")).length).toBeLessThan(1e6);
});

test("the adapter is named, and called software if it is", async ({ demo }) => {
  await demo.open();
  const { vendor, description, isSoftware } = await demo.page.evaluate(async () => {
    const info = (await navigator.gpu.requestAdapter({ powerPreference: "high-performance" }))
      ?.info;
    return {
      vendor: info?.vendor,
      description: info?.description,
      isSoftware: info?.isFallbackAdapter,
    };
  });
  const adapter = demo.page.getByLabel("Adapter");
  await expect(adapter).toContainText(description || vendor || "unnamed");
  await expect(adapter).toContainText(isSoftware ? "(WebGPU, software)" : "(WebGPU)");
});

test("a lost device gives a message, and Play resumes on a new one", async ({ demo }) => {
  await demo.open();
  await demo.page.workers()[0]?.evaluate(loseDevice);
  await demo.button("Append a token").click();
  await expect(demo.page.getByRole("alert").first()).toContainText(/has stopped.*device was lost/);
  await demo.button("Start it again").click();
  await expect(demo.stat("Slots filled")).toHaveText("33 of 48");
  await expect(demo.page.getByRole("alert")).toHaveCount(0);
});

for (const [part, button] of [
  ["Check", "Run a quick check"],
  ["Benchmark", "Run the benchmark"],
] as const) {
  test(`a lost device ends a run of ${part} with a message`, async ({ demo }) => {
    await demo.open();
    const worker = await demo.startRun(button);
    await expect(demo.part(part).getByRole("status")).toHaveText(/^[1-9]/);
    await worker.evaluate(loseDevice);
    await expect(demo.part(part).getByRole("alert")).toContainText(/ended early.*device was lost/);
    await expect(demo.button(button)).toBeEnabled();
  });
}

test("a module that doesn't load gives a message", async ({ demo }) => {
  await demo.page.route("**/*.wasm", (route) => route.fulfill({ contentType: "application/wasm" }));
  await demo.page.goto(demo.url);
  await expect(demo.page.getByRole("alert").first()).toContainText("kvrope has stopped");
});

test("a worker that doesn't load ends the search for a GPU", async ({ demo }) => {
  const broken = { contentType: "text/javascript", body: "export { missing };" };
  await demo.page.route("**/worker.js", (route) => route.fulfill(broken));
  await demo.page.goto(demo.url);
  await expect(demo.page.getByRole("alert").first()).toContainText("kvrope has stopped");
  await expect(demo.page.getByLabel("Adapter")).toHaveText("Not running");
});

test("reports that never arrive hold nothing up", async ({ demo }) => {
  await demo.page.route("**/reports.json", () => {});
  await demo.open();
  await expect(demo.stat("Slots filled")).toHaveText("32 of 48");
  await expect(demo.page.getByRole("alert")).toHaveCount(0);
});

test("the links into the manual lead to its pages", async ({ demo }) => {
  await demo.page.goto(demo.url);
  const links = demo.page.getByRole("region", { name: "Library" }).getByRole("link");
  await expect(links.first()).toBeVisible();
  for (const link of await links.all()) {
    const page = await demo.page.request.get(`${demo.url}${await link.getAttribute("href")}`);
    expect(await page.text(), page.url()).toMatch(/^# /);
  }
});

test("a link to a part lands on it once the page has filled", async ({ demo }) => {
  await demo.page.goto(`${demo.url}#check`);
  await expect(demo.part("Benchmark").locator("figure").first()).toBeVisible();
  await demo.settle();
  await expect.poll(async () => (await demo.part("Check").boundingBox())?.y).toBeLessThan(100);
});

test("Play works by keyboard alone", async ({ demo }) => {
  await demo.open();
  const press = async (...keys: string[]) => {
    for (const key of keys) await demo.page.keyboard.press(key);
  };
  await press("Tab", "Enter", "Tab");
  await expect(demo.page.getByLabel("Model")).toBeFocused();
  await press("Tab", "ArrowLeft");
  expect(await demo.figure("Bytes a token")).toBe(640);
  // Past the engines' formats, the Hadamard and the position's box, to its slider.
  await press("Tab", "Tab", "Tab", "Tab", "Home", "ArrowRight", "ArrowRight", "Tab", "Enter");
  await expect(demo.stat("Slots filled")).toHaveText("33 of 48");
  await expect(demo.page.getByRole("textbox", { name: "Position" })).toHaveValue("3");
});

test("the page fits a phone, and follows the colour scheme", async ({ demo }) => {
  const { page } = demo;
  await page.setViewportSize({ width: 340, height: 700 });
  await demo.open();
  for (const summary of await page.locator("summary").all()) await summary.click();
  expect(await page.evaluate(() => document.documentElement.scrollWidth)).toBe(340);

  const brightness = async (colorScheme: "light" | "dark") => {
    await page.emulateMedia({ colorScheme });
    const colour = await page.evaluate(
      () => getComputedStyle(document.documentElement).backgroundColor,
    );
    return Number(/\d+/.exec(colour));
  };
  expect(await brightness("light")).toBeGreaterThan(200);
  expect(await brightness("dark")).toBeLessThan(50);
});
