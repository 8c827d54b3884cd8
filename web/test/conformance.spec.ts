import { readdirSync, readFileSync } from "node:fs";
import { basename, join, resolve } from "node:path";
import { type Demo, expect, test } from "./demo.js";

const TIMEOUT = 1_200_000;
test.describe.configure({ timeout: TIMEOUT });

async function finish(demo: Demo) {
  await expect(demo.button("Stop")).toBeVisible();
  await expect(demo.button("Stop")).toBeHidden({ timeout: TIMEOUT });
  expect(await demo.part("Check").locator("li, [role=alert]").allInnerTexts()).toEqual([]);
}

/** npm runs scripts in web/, but a relative path starts where the user was. */
function caseFiles(folder: string): string[] {
  const path = resolve(process.env.INIT_CWD ?? ".", folder);
  const names = readdirSync(path).filter((name) => name.endsWith(".jsonl"));
  return names.map((name) => join(path, name));
}

test("the generated suite passes on WebGPU", async ({ demo }) => {
  await demo.open();
  await demo.button("Run the suite").click();
  await finish(demo);
  const tally = demo.page.getByRole("status", { name: "Generated suite" });
  await expect(tally).toHaveText(/^[\d,]{3,} passed, 0 failed$/);
  console.log(`Generated suite: ${await tally.innerText()}`);
});

test("every case file in KVROPE_CASES passes on WebGPU", async ({ demo }) => {
  const folder = process.env.KVROPE_CASES ?? "";
  test.skip(!folder, "KVROPE_CASES names no folder");
  const files = caseFiles(folder);
  expect(files).not.toEqual([]);

  await demo.open();
  await demo.part("Check").locator("input[type=file]").setInputFiles(files);
  await finish(demo);
  for (const file of files) {
    const cases = readFileSync(file, "utf8")
      .split("\n")
      .filter((line) => line.trim()).length;
    const tally = demo.page.getByRole("status", { name: basename(file), exact: true });
    await expect(tally).toHaveText(`${cases.toLocaleString("en")} passed, 0 failed`);
    console.log(`${basename(file)}: ${await tally.innerText()}`);
  }
});

// A software adapter gets kernels with loops, so the tests above never see the unrolled ones.
test("the browser accepts the WGSL that real GPUs get", async ({ demo }) => {
  await demo.beforeWorkers(() => {
    Object.defineProperty(GPUAdapterInfo.prototype, "isFallbackAdapter", { value: false });
    const create = GPUDevice.prototype.createShaderModule;
    GPUDevice.prototype.createShaderModule = function (descriptor) {
      create
        .call(this, descriptor)
        .getCompilationInfo()
        .then(({ messages }) => {
          for (const { message } of messages) console.error(`${descriptor.label}: ${message}`);
          console.debug("parsed");
        });
      // Parsing is quick, but building the pipeline would take minutes.
      return create.call(this, { code: "@compute @workgroup_size(1) fn main() {}" });
    };
  });
  let parsed = 0;
  demo.page.on("console", (message) => {
    if (message.text() === "parsed") parsed++;
  });
  await demo.open();
  await expect(demo.page.getByLabel("Adapter")).toContainText("(WebGPU)");
  await demo.startRun("Run the suite");
  await expect(demo.button("Stop")).toBeHidden({ timeout: TIMEOUT });
  expect(parsed).toBeGreaterThan(100);
});
