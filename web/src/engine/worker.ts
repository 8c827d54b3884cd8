// Holds the WebAssembly module and its device, so that no work of theirs can stall the page.

import { expose } from "comlink";
import init, {
  AttentionRun,
  Benchmark,
  type CacheChoice,
  Checks,
  describeModel,
  Engine,
  engineFormats,
  layerTypes,
  type ModelChoice,
  normaliseReport,
  Playground,
} from "../../generated/engine.js";
import { describeAdapter } from "./adapter.js";

let engine: Engine;
let filled: { playground: Playground; settings: string; history: number[] } | undefined;
let attention: AttentionRun;
let checks: Checks | undefined;
let benchmark: Benchmark;

/** The cache after appending `history`, of which only what is new has to run. */
async function cache(model: ModelChoice, choice: CacheChoice, history: number[]) {
  const settings = JSON.stringify([model, choice]);
  const earlier = filled;
  filled = undefined;
  const continues =
    earlier?.settings === settings && earlier.history.every((at, token) => at === history[token]);
  if (!continues) earlier?.playground.free();
  const playground = continues ? earlier.playground : new Playground(engine, model, choice);
  await playground.append(history.slice(continues ? earlier.history.length : 0));
  filled = { playground, settings, history };
  return playground.cache();
}

const benchmarkState = () => ({
  upcoming: benchmark.upcoming(),
  remaining: benchmark.remaining(),
  report: benchmark.report(),
});

const api = {
  async open() {
    await init({ module_or_path: "engine_bg.wasm" });
    engine = await Engine.open();
  },
  adapter: () => describeAdapter(engine.hardware()),
  isLost: () => engine.isLost(),

  describeModel,
  engineFormats,
  layerTypes,
  preview: (model: ModelChoice, position: number) => engine.preview(model, position),
  cache,
  accuracy: (model: ModelChoice) => engine.accuracy(model),
  accuracyAt: (model: ModelChoice, position: number) => engine.accuracyAt(model, position),

  /** Gives the number of steps, each of which measures one format. */
  async startAttention(model: ModelChoice, tokens: number, everything: boolean) {
    attention = await AttentionRun.start(engine, model, tokens, everything);
    return attention.remaining();
  },
  stepAttention: () => attention.step(),

  /** Takes a case file's text, or else generates the suite, and gives the cases' names. */
  loadChecks(subset: boolean, text?: string) {
    const loaded = text === undefined ? Checks.generated(engine) : Checks.fromFile(engine, text);
    checks?.free();
    checks = loaded;
    if (subset) checks.keepSubset();
    return checks.names();
  },
  async failure(index: number) {
    if (!checks) throw new Error("no cases are loaded");
    return checks.failure(index);
  },

  async startBenchmark(everything: boolean) {
    benchmark = await Benchmark.start(engine, (await api.adapter()).name, everything);
    return benchmarkState();
  },
  async stepBenchmark() {
    await benchmark.step();
    return benchmarkState();
  },
  normaliseReport,
};

export type Api = typeof api;

expose(api);
