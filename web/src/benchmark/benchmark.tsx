import { useState } from "preact/hooks";
import type { Adapter } from "../engine/adapter.js";
import type { EngineClient } from "../engine/client.js";
import type { LongRun } from "../engine/hooks.js";
import { download } from "../ui/files.js";
import { Choices, FileButton, Problem, RunButton, Section } from "../ui/parts.js";
import { Progress } from "../ui/progress.js";
import { Comparison } from "./comparison.js";
import { FusionChart, scaleFor } from "./fusion-chart.js";
import { useOtherReports } from "./other-reports.js";
import { columnsOf, isFromBrowser, pairsOf } from "./report.js";
import { WorkloadTable } from "./workload-table.js";

const CAVEATS = {
  gpu: undefined,
  software: "This adapter is software, so its times say nothing of a GPU's.",
  cpu: "Running the benchmark needs WebGPU. Reports from elsewhere still show.",
};

interface Props {
  engine: EngineClient;
  adapter?: Adapter;
  run: LongRun;
  mayStart: boolean;
}

interface State {
  upcoming?: string;
  remaining: number;
  report: string;
}

export function Benchmark({ engine, adapter, run, mayStart }: Props) {
  const [everything, setEverything] = useState(false);
  const [operation, setOperation] = useState("append_kv");
  const [state, setState] = useState<State>();
  const [finished, setFinished] = useState<string>();
  const others = useOtherReports(engine);

  const start = () =>
    run.start(async (engine) => {
      setState(undefined);
      let state: State = await engine.call((api) => api.startBenchmark(everything));
      setState(state);
      while (state.upcoming) {
        state = await engine.call((api) => api.stepBenchmark());
        setState(state);
      }
      setFinished(state.report);
    });

  // A finished result stays until the next one is finished.
  const report = finished ?? state?.report;
  const isPartial = !finished && state !== undefined;
  const [own, latest] = [report, state?.report].map((json) =>
    json ? columnsOf(json, isPartial ? "this browser, in part" : "this browser")[0] : undefined,
  );
  const columns = [...(own ? [own] : []), ...others.added, ...others.project];
  const known =
    [...others.added, ...others.project].find(isFromBrowser) ??
    others.project.find(({ backend }) => backend === "wgpu");
  // Some of the project's reports time only attention, which is in the table.
  const charted = columns.filter(
    (column) => !others.project.includes(column) || pairsOf(column, operation).family,
  );
  const scale = scaleFor(charted, operation);
  const [successes, failures] = [latest?.workloads.length ?? 0, latest?.failures ?? []];
  const caveat = adapter && CAVEATS[adapter.kind];
  return (
    <Section
      title="Benchmark"
      lead="Is it fast on your GPU? One fused launch beside separate rope and set_rows calls."
      onFiles={others.add}
    >
      <div class="card stack" aria-busy={run.running}>
        <div class="buttons">
          <RunButton run={run} onStart={mayStart ? start : undefined}>
            Run the benchmark
          </RunButton>
          <button
            type="button"
            disabled={!report}
            onClick={() =>
              report && download(`kvrope-bench${isPartial ? "-partial" : ""}.json`, report)
            }
          >
            Download the {isPartial && "partial "}report
          </button>
          <FileButton onFiles={others.add}>Add reports…</FileButton>
          <label class="toggle">
            <input
              type="checkbox"
              checked={everything}
              onChange={() => setEverything(!everything)}
            />
            Every workload, not only the charted ones
          </label>
        </div>
        {caveat && <p class="notice">{caveat}</p>}
        <Problem>{run.error && `The benchmark ended early: ${run.error}`}</Problem>
        {others.problems.map((problem) => (
          <Problem key={problem}>{problem}</Problem>
        ))}
        {(state || run.running) && (
          <Progress
            title="Workloads"
            verb="timed"
            successes={successes}
            failures={failures}
            total={state && successes + failures.length + state.remaining}
            current={state?.upcoming}
            running={run.running}
          />
        )}
        {own && known && <Comparison own={own} known={known} operation={operation} />}
        {columns.length > 0 && (
          <>
            <div class="chart-options">
              <Choices
                legend="Time a layer on one logarithmic scale, and the speed-up from fusing"
                options={["append_kv", "rope_set_rows"]}
                value={operation}
                onChange={setOperation}
              />
              <span class="key ours">fused</span>
              <span class="key baseline">unfused</span>
            </div>
            <div class="fusion-charts">
              {charted.map((column, index) => (
                <FusionChart
                  key={index}
                  column={column}
                  operation={operation}
                  scale={scale}
                  onRemove={others.added.includes(column) ? () => others.remove(column) : undefined}
                />
              ))}
            </div>
            <WorkloadTable columns={columns} />
          </>
        )}
      </div>
    </Section>
  );
}
