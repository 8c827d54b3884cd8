import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import type { Locator } from "@playwright/test";
import { expect, MARKUP, test } from "./demo.js";

const REPORTS = "../benches/reports";

function report(device: string, version = 1): string {
  const timed = (name: string, us: number) => ({
    name,
    bytes: 1000,
    median_us: us,
    min_us: us,
    max_us: us,
  });
  const workloads = [timed("append_kv/f32-f16/7t", 2), timed("append_kv/f32-f16/unfused/7t", 5)];
  const run = { device, driver: "none", backend: "cuda", copy_gbps: 2, workloads };
  return JSON.stringify({ format: "kvrope-bench", version, kvrope: "0.1.0", runs: [run] });
}

test("a run is charted, and its download is a report that kvrope reads", async ({ demo }) => {
  await demo.open();
  const part = demo.part("Benchmark");
  await expect(demo.button("Download the report")).toBeDisabled();
  await demo.button("Run the benchmark").dblclick();
  await expect(demo.button("Stop")).toBeVisible();
  await expect(demo.button("Download the partial report")).toBeEnabled();
  await expect(demo.button("Stop")).toBeHidden({ timeout: 240_000 });
  await expect(part.getByRole("status")).toHaveText(/^\d+ timed, 0 failed$/);
  const chart = part.locator("figure", { hasText: "this browser" });
  for (const operation of ["append_kv", "rope_set_rows"]) {
    await part.getByRole("radio", { name: operation }).check();
    await expect(chart).toContainText(`${operation}/f32-f16`);
    await expect(chart.locator(".pair").first()).toHaveText(/^1 token[\d.]+×[\d.,]+ µs[\d.,]+ µs$/);
  }

  await expect(part.locator(".stat", { hasText: "One token" })).toContainText("the NVIDIA");
  await part.getByText(/^All \d+ workloads/).click();
  const largest = part.getByRole("row", { name: "append_kv/f32-f16/16384t" }).getByRole("cell");
  await expect(largest.first()).toHaveText(/%\)( at \d+t)?$/);

  const download = demo.page.waitForEvent("download");
  await demo.button("Download the report").click();
  const text = readFileSync(await (await download).path(), "utf8");
  const [run] = JSON.parse(text).runs;
  expect(run.backend).toBe("wgpu");
  await expect(demo.page.getByLabel("Adapter")).toContainText(run.device);
  await expect(part.getByRole("status")).toHaveText(`${run.workloads.length} timed, 0 failed`);
  await demo.drop(part, { "saved.json": text });
  await expect(part.locator("figure", { hasText: "saved.json" })).toContainText(run.device);
  await expect(part.locator(".stat", { hasText: "One token" })).toContainText("1× the time of the");
  await expect(part.getByRole("columnheader", { name: "saved.json" })).toBeVisible();

  const figures = await chart.textContent();
  await demo.startRun("Run the benchmark");
  await demo.button("Stop").click();
  await expect(chart).toHaveText(figures ?? "");
});

test("the project's reports are shown", async ({ demo }) => {
  await demo.open();
  const runs = readdirSync(REPORTS)
    .filter((name) => name.endsWith(".json"))
    .sort()
    .map((name) => JSON.parse(readFileSync(join(REPORTS, name), "utf8")))
    .flatMap(({ format, runs }) => (format === "kvrope-bench" ? runs : []))
    .filter((run) => JSON.stringify(run).includes("/unfused/"));
  const charts = demo.part("Benchmark").locator("figure");
  await expect(charts.locator("figcaption strong")).toHaveText(runs.map(({ device }) => device));
  await expect(charts.filter({ hasText: "NVIDIA" }).first()).toContainText("×");
});

test("other reports are added as text, and bad ones refused", async ({ demo }) => {
  await demo.open();
  const part = demo.part("Benchmark");
  await demo.drop(part, { "a.json": "{}", "b.json": report(MARKUP), "c.json": report("later", 2) });
  await expect(part.getByRole("alert")).toHaveText([
    /a.json: not a report/,
    /c.json: .* version is 2/,
  ]);
  const chart = part.locator("figure", { hasText: "b.json" });
  await expect(chart).toContainText(MARKUP);
  await expect(chart.locator(".pair")).toHaveText("7 tokens2.50×2 µs5 µs");
  await part.getByText(/^All \d+ workloads/).click();
  await expect(part.getByRole("row", { name: "append_kv/f32-f16/7t" })).toContainText("2 (25%)");

  // The H100's longest time is hundreds of µs, and the same scale serves this chart.
  const width = async (bars: Locator) => (await bars.last().boundingBox())?.width ?? Number.NaN;
  const known = part.locator("figure", { hasText: "NVIDIA" }).first();
  expect(await width(chart.locator("i"))).toBeLessThan((await width(known.locator("i"))) / 2);

  await demo.drop(part, { "again.json": report(MARKUP) });
  await expect(part.getByRole("alert")).toHaveText(/again.json: it is shown already/);
  await chart.getByRole("button", { name: "Remove" }).click();
  await expect(chart).toHaveCount(0);
});
