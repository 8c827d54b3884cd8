import { expect, parseFigure, test } from "./demo.js";

test("each format gets its size, a time and an error that follows its bits", async ({ demo }) => {
  await demo.open();
  await demo.pasteConfig({ model_type: "llama", head_dim: 64, num_attention_heads: 2 });
  const part = demo.part("Attention");
  await part.getByRole("radio", { name: "256" }).check();
  await demo.startRun("Measure attention");
  await expect(demo.button("Run the benchmark")).toBeDisabled();
  await expect(part.getByRole("status")).toHaveText("6 formats at 256 tokens", {
    timeout: 280_000,
  });

  const errorOf = async (format: string, bits: number) => {
    const row = part.getByRole("row").filter({ has: demo.page.getByText(format, { exact: true }) });
    const [size = "", time = "", error = ""] = await row.locator("td").allInnerTexts();
    expect(parseFigure(size), format).toBeCloseTo((2 * 256 * 2 * 64 * bits) / 8 / 2 ** 20, 3);
    expect(time, format).toMatch(/^[\d.,]+ µs [\d.]+×$/);
    return parseFigure(error);
  };
  const [bf16, q8] = [await errorOf("bf16", 16), await errorOf("q8_0", 8.5)];
  const [q4, transformed] = [await errorOf("q4_0", 4.5), await errorOf("q4_0+hadamard=64", 4.5)];
  expect(bf16).toBeGreaterThan(0);
  expect(bf16).toBeLessThan(q8);
  expect(4 * q8).toBeLessThan(transformed);
  expect(transformed).toBeLessThan(q4);

  await demo.page.getByLabel("Model").selectOption("Qwen3 8B");
  await expect(part.getByRole("status")).toContainText("the model that was chosen before");
});
