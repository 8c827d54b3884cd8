import { type Demo, expect, MARKUP, parseFigure, test } from "./demo.js";

const LLAMA = { model_type: "llama", head_dim: 32, num_attention_heads: 2, rope_theta: 10_000 };

async function chooseCache(demo: Demo, dtype: string) {
  await demo.page.getByRole("radio", { name: dtype, exact: true }).check();
}

/** Holds the pair of elements 1 and 17 to the formula, within the three digits shown. */
async function expectRotation(demo: Demo, position: number) {
  await demo.setPosition(position);
  const [a, b] = [await demo.cell("K before", 0, 1), await demo.cell("K before", 0, 17)];
  const angle = position * LLAMA.rope_theta ** (-2 / LLAMA.head_dim);
  const [cos, sin] = [Math.cos(angle), Math.sin(angle)];
  expect(Math.hypot(a, b)).toBeGreaterThan(0.2);
  expect(await demo.cell("K after", 0, 1)).toBeCloseTo(a * cos - b * sin, 1.6);
  expect(await demo.cell("K after", 0, 17)).toBeCloseTo(a * sin + b * cos, 1.6);
}

test("a pasted config rotates by the formula, from position 0 to 10 million", async ({ demo }) => {
  await demo.open();
  await demo.pasteConfig(LLAMA);
  for (const position of [0, 3, 10_000_000]) {
    await expectRotation(demo, position);
    expect(await demo.figure("Rotation error")).toBeLessThan(5e-6);
  }
  const field = demo.page.getByRole("textbox", { name: "Position" });
  const typings = {
    "128k": "128,000",
    "131.072": "131,072",
    "1.1M": "1,100,000",
    "1,5M": "1,500,000",
  };
  for (const [typed, taken] of Object.entries(typings)) {
    await demo.setPosition(typed);
    await expect(field).toHaveValue(taken);
    await expect(demo.page.getByRole("alert")).toHaveCount(0);
  }
  for (const refused of ["-5", "20M", "1.5", "x"]) {
    await demo.setPosition(7);
    await demo.setPosition(refused);
    await expect(field).toHaveValue("7");
    await expect(demo.page.getByRole("alert")).toContainText("from 0 to 10 million");
  }
  await demo.setPosition("10M");
  await demo.button("Append a token").click();
  await expect(field).toHaveValue("10,000,001");
});

test("appended tokens fill slots with the rotated keys, and then replace the oldest", async ({
  demo,
}) => {
  await demo.open();
  await chooseCache(demo, "f32");
  await demo.button("Clear").click();
  await expect(demo.stat("Slots filled")).toHaveText("0 of 48");
  await demo.setPosition(77);
  const rotated = await demo.cell("K after", 0, 2);

  await demo.button("Append a token").click();
  await expect(demo.stat("Slots filled")).toHaveText("1 of 48");
  expect(await demo.readCell("Cache slots", 4, 2)).toMatch(/^slot 4 \(position 77\)/);
  expect(await demo.cell("Cache slots", 4, 2)).toBe(rotated);
  expect(await demo.readCell("Cache slots", 5, 2)).toBe("slot 5 (empty), element 2: 0");

  for (let click = 0; click < 6; click++) await demo.button("Append 8 tokens").click();
  await expect(demo.stat("Slots filled")).toHaveText("48 of 48");
  expect(await demo.readCell("Cache slots", 4, 0)).toMatch(/^slot 4 \(position 125\)/);
});

test("each cache type has its size and its error, which a Hadamard lowers", async ({ demo }) => {
  await demo.open();
  const bits = { f32: 32, f16: 16, bf16: 16, q8_0: 8.5, f8e4m3: 8, f8e5m2: 8, q4_0: 4.5 };
  let lastError = -1;
  for (const [dtype, size] of Object.entries(bits)) {
    await chooseCache(demo, dtype);
    expect(await demo.figure("Bytes a token")).toBe((8 * 128 * size) / 8);
    const error = await demo.figure("Quantisation error");
    expect(error, dtype).toBeGreaterThan(lastError);
    lastError = error;
  }
  expect(lastError).toBeLessThan(20);
  await demo.page.getByLabel("Hadamard").check();
  expect(await demo.figure("Quantisation error")).toBeLessThan(0.8 * lastError);
});

test("scaled caches have their sizes, and read back within their precision", async ({ demo }) => {
  const expectCache = async (format: string, bytes: number, [least, most]: [number, number]) => {
    await chooseCache(demo, format);
    expect(await demo.figure("Bytes a token"), format).toBe(bytes);
    const error = await demo.figure("Quantisation error");
    expect(error > least && error < most, `${format}: ${error}%`).toBe(true);
  };
  await demo.open();
  await expectCache("i8", 8 * 128, [0.5, 2]);
  await expectCache("e2m1", 8 * 64, [5, 25]);
  await expectCache("int8_per_head", 8 * (128 + 4), [0.5, 2]);
  await expectCache("nvfp4", 8 * (64 + 8), [5, 15]);

  const models = demo.page.getByLabel("Model");
  await models.selectOption("DeepSeek-V3 (latent attention)");
  await expectCache("deepseek_v32", 656, [1, 4]);
  await models.selectOption("DeepSeek-V4-Flash");
  await expect(demo.page.getByRole("radio", { name: "deepseek_v32" })).toHaveCount(0);
  await expect(demo.page.getByRole("radio", { name: "q4_0" })).toBeChecked();
  await expectCache("deepseek_v4", 584, [1, 4]);
});

test("every preset rotates exactly, where f32 angles drift", async ({ demo }) => {
  await demo.open();
  const models = demo.page.getByLabel("Model");
  const presets = (await models.locator("option").allInnerTexts()).slice(0, -1);
  expect(presets.length).toBeGreaterThan(3);
  const rows = demo.part("Accuracy").locator("tbody tr");
  await demo.page.getByText("The figures").click();
  for (const preset of presets) {
    await models.selectOption(preset);
    expect(await demo.figure("Rotation error"), preset).toBeLessThan(5e-6);
    const errors = async (column: number) =>
      (await rows.locator(`td:nth-of-type(${column})`).allInnerTexts()).map(parseFigure);
    expect(Math.max(...(await errors(1))), preset).toBeLessThan(1e-6);
    expect(Math.max(...(await errors(2))), preset).toBeGreaterThan(0.01);
    // At first the plain shader is right too, so what grows is the angle's error.
    expect(parseFigure(await rows.first().locator("td").last().innerText())).toBeLessThan(2e-3);
    await expect(rows.last()).toContainText("10,000,000");
    await expect(demo.page.getByRole("alert")).toHaveCount(0);
  }
  await expect(demo.part("Accuracy").locator("circle")).toHaveCount(2 * (await rows.count()) + 2);

  await demo.setPosition(10);
  const early = await demo.figure("Plain f32 angles");
  await demo.setPosition("5M");
  expect(await demo.figure("Plain f32 angles")).toBeGreaterThan(10 * early);
  await expect(demo.part("Accuracy").locator(".mark text")).toHaveText("5,000,000");
});

test("a latent row counts its latent as well as its rotary key", async ({ demo }) => {
  await demo.open();
  await demo.pasteConfig({ model_type: "deepseek_v3", kv_lora_rank: 512, qk_rope_head_dim: 64 });
  await chooseCache(demo, "f16");
  expect(await demo.figure("Bytes a token")).toBe(2 * (512 + 64));
});

test("layer types and pairings can be chosen", async ({ demo }) => {
  await demo.open();
  await demo.pasteConfig({ model_type: "gemma3_text", head_dim: 32 });
  const full = await demo.cell("K after", 0, 1);
  await demo.page.getByRole("radio", { name: "sliding_attention" }).check();
  expect(await demo.cell("K after", 0, 1)).not.toBe(full);
  await demo.page.getByRole("textbox", { name: "config.json" }).press("Space");
  await demo.settle();
  await expect(demo.page.getByRole("radio", { name: "sliding_attention" })).toBeChecked();

  await demo.pasteConfig({ ...LLAMA, model_type: "unheard_of" });
  await expect(demo.page.getByRole("alert")).toContainText("Choose a pairing");
  await demo.page.getByRole("radio", { name: "halves" }).check();
  await expectRotation(demo, 5);

  await demo.pasteConfig({ model_type: "deepseek_v3" });
  await expect(demo.part("Play")).toContainText("neighbours paired");
});

test("a rotation that depends on the sequence's length is given one", async ({ demo }) => {
  await demo.open();
  const short = demo.page.getByRole("group", { name: "Sequence length" }).getByLabel("4096");
  await expect(short).toHaveCount(0);
  const rope_scaling = { rope_type: "dynamic", factor: 2 };
  await demo.pasteConfig({ ...LLAMA, max_position_embeddings: 4096, rope_scaling });
  await demo.setPosition(3000);
  const stretched = await demo.cell("K after", 0, 1);
  // Within the length that it was trained on, the scaling changes nothing.
  await short.check();
  await expectRotation(demo, 3000);
  expect(await demo.cell("K after", 0, 1)).not.toBe(stretched);
});

test("a layer type without a rotation leaves the others to choose", async ({ demo }) => {
  await demo.open();
  const rope_parameters = { a_plain: null, turning: { rope_theta: 10_000 } };
  const layer_types = Object.keys(rope_parameters);
  await demo.pasteConfig({ ...LLAMA, rope_parameters, layer_types });
  await expectRotation(demo, 5);
  await demo.page.getByRole("radio", { name: "a_plain" }).check();
  await expect(demo.page.getByRole("alert")).toContainText("has no RoPE");
  await demo.page.getByRole("radio", { name: "turning" }).check();
  await expectRotation(demo, 7);
});

test("a config replaces the last one, pasted or dropped, and outlasts a preset", async ({
  demo,
}) => {
  const { page } = demo;
  const box = page.getByRole("textbox", { name: "config.json" });
  const withHeads = (heads: number) => JSON.stringify({ ...LLAMA, num_attention_heads: heads });
  await page.context().grantPermissions(["clipboard-read", "clipboard-write"]);
  await demo.open();
  await demo.drop(demo.part("Play"), { "config.json": withHeads(3) });
  await expect(demo.part("Play")).toContainText("3 key heads of 32");

  await page.evaluate((text) => navigator.clipboard.writeText(text), withHeads(5));
  await box.click();
  await box.press("ControlOrMeta+v");
  await expect(box).toHaveValue(withHeads(5));
  await box.press("ControlOrMeta+z");
  await expect(box).toHaveValue(withHeads(3));
  await box.press("ControlOrMeta+Shift+z");

  await page.getByLabel("Model").selectOption("Qwen3 8B");
  await expect(demo.part("Play")).toContainText("8 key heads of 128");
  await page.getByLabel("Model").selectOption("Paste a config.json…");
  await expect(demo.part("Play")).toContainText("5 key heads of 32");
});

test.describe(() => {
  test.use({ hasTouch: true });
  test("a tap reads the cell under the finger", async ({ demo }) => {
    await demo.open();
    const map = demo.page.locator("figure", { hasText: "Cache slots" });
    await map.locator("canvas").tap();
    await expect(map.locator("output")).toHaveText(/^slot 2[34] .*element 6[34]:/);
  });
});

test("a bad config gives a message, as text, and the next one works", async ({ demo }) => {
  await demo.open();
  const refusals: [string | object, string][] = [
    ["{", "not a JSON object"],
    [{ dim: 4096, n_heads: 32, rope_theta: 1e6 }, "isn't a model's config.json"],
    [{ ...LLAMA, rope_scaling: { rope_type: MARKUP } }, MARKUP],
    [{ ...LLAMA, head_dim: 16_384, num_attention_heads: 64 }, "this page takes"],
    [{ ...LLAMA, model_type: "unheard_of", yarn: 1 }, "delete that field"],
    [{ ...LLAMA, head_dim: -1 }, "Correct the text"],
    [{ ...LLAMA, head_dim: 80 }, "80 elements. Choose f32"],
  ];
  for (const [config, message] of refusals) {
    await demo.pasteConfig(config);
    await expect(demo.page.getByRole("alert")).toContainText(message);
    await expect(demo.page.getByRole("alert")).not.toContainText(/`|::/);
    await expect(demo.stat("Bytes a token")).toHaveText("–");
  }
  await chooseCache(demo, "f16");
  expect(await demo.figure("Bytes a token")).toBe(2 * 80 * 2);
  await expect(demo.page.getByRole("alert")).toHaveCount(0);
});

for (const [what, script] of Object.entries({
  WebGPU: () => Reflect.deleteProperty(Object.getPrototypeOf(navigator), "gpu"),
  "an adapter": () => Object.assign(GPU.prototype, { requestAdapter: async () => null }),
})) {
  test(`without ${what}, the page says how to get it and plays on the CPU`, async ({ demo }) => {
    await demo.beforeWorkers(script);
    await demo.open();
    await expect(demo.page.getByLabel("Adapter")).toHaveText("CPU (no WebGPU)");
    await expect(demo.page.getByRole("note")).toContainText("To get it");
    await expect(demo.part("Check")).toContainText("needs WebGPU");
    await expect(demo.button("Run the benchmark")).toBeDisabled();
    await demo.pasteConfig(LLAMA);
    await expectRotation(demo, 1_000_000);
    expect(await demo.figure("Rotation error")).toBeGreaterThan(0);
    await demo.button("Append a token").click();
    await expect(demo.stat("Slots filled")).toHaveText("33 of 48");
  });
}
