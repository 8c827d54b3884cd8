import { test as base, expect, type Locator, type Page, type Worker } from "@playwright/test";
import { serve } from "../scripts/serve.js";

export { expect };

/** Text that would add an element to the page if it were taken for HTML. */
export const MARKUP = "<u id=injected>x</u>";

/** The page, as a visitor uses it. */
export class Demo {
  constructor(
    readonly page: Page,
    readonly url: string,
  ) {}

  async open() {
    await this.page.goto(this.url);
    await expect(this.page.getByLabel("Adapter")).toHaveAttribute("data-kind");
    await this.settle();
  }

  /** Waits until all that the page shows belongs to its current settings. */
  async settle() {
    await expect(this.page.locator("[aria-busy=true]")).toHaveCount(0);
  }

  part(name: "Play" | "Attention" | "Accuracy" | "Check" | "Benchmark"): Locator {
    return this.page.getByRole("region", { name });
  }

  button(name: string): Locator {
    return this.page.getByRole("button", { name });
  }

  stat(label: string): Locator {
    return this.page.locator(".stat", { hasText: label }).locator("strong");
  }

  async figure(label: string): Promise<number> {
    await this.settle();
    return parseFigure(await this.stat(label).innerText());
  }

  async pasteConfig(config: string | object) {
    await this.page.getByLabel("Model").selectOption("Paste a config.json…");
    const text = typeof config === "string" ? config : JSON.stringify(config);
    await this.page.getByRole("textbox", { name: "config.json" }).fill(text);
    await this.settle();
  }

  async setPosition(position: number | string) {
    const field = this.page.getByRole("textbox", { name: "Position" });
    await field.fill(String(position));
    await field.press("Enter");
    await this.settle();
  }

  /** What a heat map says of one cell, reached by keyboard. */
  async readCell(title: string, row: number, column: number): Promise<string> {
    await this.settle();
    const map = this.page.locator("figure", { hasText: title });
    await map.locator("canvas").focus();
    const keys = [...Array(row).fill("ArrowDown"), ...Array(column).fill("ArrowRight")];
    for (const key of keys) await this.page.keyboard.press(key);
    const text = await map.locator("output").innerText();
    await map.locator("canvas").blur();
    return text;
  }

  async cell(title: string, row: number, column: number): Promise<number> {
    return parseFigure((await this.readCell(title, row, column)).split(": ")[1] ?? "");
  }

  async drop(target: Locator, files: Record<string, string>) {
    const dataTransfer = await this.page.evaluateHandle((files) => {
      const transfer = new DataTransfer();
      for (const [name, text] of Object.entries(files)) transfer.items.add(new File([text], name));
      return transfer;
    }, files);
    await target.dispatchEvent("drop", { dataTransfer });
  }

  /** Runs `script` in each worker before the worker's own code. */
  async beforeWorkers(script: () => void) {
    await this.page.route("**/worker.js", async (route) => {
      const response = await route.fetch();
      await route.fulfill({ response, body: `(${script})();${await response.text()}` });
    });
  }

  /** Starts a long run, and gives the worker that it gets. */
  async startRun(button: string): Promise<Worker> {
    const worker = this.page.waitForEvent("worker");
    await this.button(button).click();
    return worker;
  }
}

export const parseFigure = (text: string) =>
  Number.parseFloat(text.replaceAll("−", "-").replaceAll(",", ""));

/** Every test also fails on a console error or warning, or on a request that leaves the page's folder. */
export const test = base.extend<{ demo: Demo }, { url: string }>({
  url: [
    // biome-ignore lint/correctness/noEmptyPattern: Playwright reads a fixture's needs from the pattern.
    async ({}, use) => {
      const server = await serve(0);
      await use(server.url);
      await server.close();
    },
    { scope: "worker" },
  ],
  demo: async ({ page, url }, use) => {
    const complaints: string[] = [];
    page.on("pageerror", (error) => complaints.push(String(error)));
    page.on("console", (message) => {
      if (["error", "warning"].includes(message.type())) complaints.push(message.text());
    });
    page.on("request", (request) => {
      if (!request.url().startsWith(url)) complaints.push(`requested ${request.url()}`);
    });
    await use(new Demo(page, url));
    expect(complaints).toEqual([]);
    await expect(page.locator("#injected")).toHaveCount(0);
  },
});
