import { useState } from "preact/hooks";
import type { FormatRow, ModelChoice } from "../../generated/engine.js";
import type { Adapter } from "../engine/adapter.js";
import type { LongRun } from "../engine/hooks.js";
import { count } from "../ui/format.js";
import { Choices, NeedsWebGpu, Problem, RunButton, Section } from "../ui/parts.js";
import { FormatTable } from "./format-table.js";

const CONTEXTS = [256, 4096, 32_768, 131_072];

interface Props {
  model: ModelChoice;
  adapter?: Adapter;
  run: LongRun;
  mayStart: boolean;
}

interface Results {
  model: ModelChoice;
  tokens: number;
  total?: number;
  rows: FormatRow[];
}

export function Attention({ model, adapter, run, mayStart }: Props) {
  const isSoftware = adapter?.kind === "software";
  const [chosen, choose] = useState<number>();
  const tokens = chosen ?? (isSoftware ? 256 : 32_768);
  const [everything, setEverything] = useState(false);
  const [results, setResults] = useState<Results>();

  const start = () =>
    run.start(async (engine) => {
      let rows: FormatRow[] = [];
      setResults({ model, tokens, rows });
      const total = await engine.call((api) => api.startAttention(model, tokens, everything));
      while (rows.length < total) {
        rows = [...rows, await engine.call((api) => api.stepAttention())];
        setResults({ model, tokens, total, rows });
      }
    });

  return (
    <Section
      title="Attention"
      lead="A new token reads the whole cache of the model above. What does each format save, and lose?"
    >
      {adapter?.kind === "cpu" ? (
        <NeedsWebGpu />
      ) : (
        <div class="card attention" aria-busy={run.running}>
          <div class="controls">
            <Choices
              legend="Context, in tokens"
              options={CONTEXTS.map(count)}
              value={count(tokens)}
              onChange={(name) => choose(CONTEXTS.find((one) => count(one) === name))}
            />
            <div class="buttons">
              <RunButton run={run} onStart={mayStart ? start : undefined}>
                Measure attention
              </RunButton>
              <label class="toggle">
                <input
                  type="checkbox"
                  checked={everything}
                  onChange={() => setEverything(!everything)}
                />
                Every format
              </label>
            </div>
            <p>
              Sizes and times are those of one layer. The error is the output's, as an RMS against
              an f32 cache of made-up keys with outliers.
            </p>
            {isSoftware && (
              <p class="notice">This adapter is software, so its times say nothing of a GPU's.</p>
            )}
          </div>
          <div>
            <Problem>{run.error && `The measurement ended early: ${run.error}`}</Problem>
            <output>{status(results, model, run.running)}</output>
            {results?.rows[0] && <FormatTable rows={results.rows} />}
          </div>
        </div>
      )}
    </Section>
  );
}

function status(results: Results | undefined, model: ModelChoice, running: boolean): string {
  if (!results) return "Measure to see each format's size, time and error on this adapter.";
  const { tokens, total, rows } = results;
  const which = results.model === model ? "" : ", for the model that was chosen before";
  const done = rows.length === total ? total : `${rows.length} of ${total ?? "the"}`;
  return `${running ? "Measuring: " : ""}${done} formats at ${count(tokens)} tokens${which}`;
}
