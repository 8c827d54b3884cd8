import { expect, MARKUP, test } from "./demo.js";

const floats = (...values: number[]) =>
  Buffer.from(new Float32Array(values).buffer).toString("base64");

/** A case that copies [1, 2], and expects `expected`. */
function copyCase(name: string, expected: number[]): string {
  const view = { dtype: "f32", offset: 0, shape: [2], strides: [4] };
  return JSON.stringify({
    name,
    op: "cpy",
    buffers: { a: floats(1, 2), b: floats(0, 0) },
    tensors: { src: { buffer: "a", ...view }, dst: { buffer: "b", ...view } },
    expect: { buffers: { b: floats(...expected) } },
  });
}

test("dropped files are replayed, and failures and bad files are listed", async ({ demo }) => {
  await demo.open();
  const check = demo.part("Check");
  await demo.drop(check, {
    "prose.jsonl": `${copyCase("right", [1, 2])}\nhello`,
    "empty.jsonl": "",
    "config.json": "{}",
    "mixed.jsonl": [copyCase("right", [1, 2]), copyCase(MARKUP, [1, 3])].join("\n"),
  });
  await expect(check.getByRole("status", { name: "mixed.jsonl" })).toHaveText("1 passed, 1 failed");
  await expect(check.getByRole("listitem")).toHaveCount(1);
  await expect(check.getByRole("listitem")).toContainText(MARKUP);
  await expect(check.getByRole("listitem")).toContainText(/expected 3.*found 2/);
  await expect(check.getByRole("alert")).toHaveText([
    /prose.jsonl: line 2/,
    /holds no case/,
    /config.json: it isn't a case file/,
  ]);

  await demo.settle();
  const file = (name: string, buffer: Buffer) => ({ name, buffer, mimeType: "text/plain" });
  await check
    .locator("input[type=file]")
    .setInputFiles([
      file("picture.png", Buffer.from([0x89, 0x50, 0xff])),
      file("windows.jsonl", Buffer.from(`\ufeff${copyCase("right", [1, 2])}\r\n`, "utf16le")),
    ]);
  await expect(check.getByRole("status", { name: "windows" })).toHaveText("1 passed, 0 failed");
  await expect(check.getByRole("alert")).toHaveText(/picture.png: the file is not UTF-8/);
});

test("the page works during the suite, which can be stopped", async ({ demo }) => {
  await demo.open();
  const worker = await demo.startRun("Run every case");
  const tally = demo.page.getByRole("status", { name: "Generated suite" });
  await expect(tally).toHaveText(/^[1-9]\d* passed/);
  await expect(demo.button("Run the benchmark")).toBeDisabled();
  await demo.button("Append a token").click();
  await expect(demo.stat("Slots filled")).toHaveText("33 of 48");

  await demo.drop(demo.part("Check"), { "late.jsonl": copyCase("right", [1, 2]) });
  await Promise.all([worker.waitForEvent("close"), demo.button("Stop").click()]);
  await expect(tally).toHaveText(/^stopped at/);
  await expect(demo.page.getByRole("alert")).toHaveText(/^Didn't check late.jsonl/);
  await expect(demo.button("Run the benchmark")).toBeEnabled();
});
