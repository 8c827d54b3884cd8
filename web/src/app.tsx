import { useEffect, useState } from "preact/hooks";
import type { ModelChoice } from "../generated/engine.js";
import { Accuracy } from "./accuracy/accuracy.js";
import { Attention } from "./attention/attention.js";
import { Benchmark } from "./benchmark/benchmark.js";
import { Check } from "./check/check.js";
import type { Adapter } from "./engine/adapter.js";
import { EngineClient, type Work } from "./engine/client.js";
import { useAnswer, useLongRun } from "./engine/hooks.js";
import { GetIt } from "./get-it.js";
import { AdapterNotice, Introduction, Masthead } from "./masthead.js";
import { FIRST_POSITION, Play } from "./play/play.js";
import { FIRST_PRESET } from "./play/presets.js";
import { sentence } from "./ui/format.js";
import { Problem } from "./ui/parts.js";

const askAdapter: Work<Adapter> = (api) => api.adapter();

export function App() {
  const [engine, setEngine] = useState(() => new EngineClient());
  const [breakage, setBreakage] = useState<string>();
  useEffect(() => {
    setBreakage(undefined);
    engine.broken.then((error) => setBreakage(sentence(error)));
  }, [engine]);
  const adapter = useAnswer(engine, askAdapter).value;
  const hasWebGpu = adapter && adapter.kind !== "cpu";

  const [model, setModel] = useState<ModelChoice>({ config: FIRST_PRESET.config });
  const [position, setPosition] = useState(FIRST_POSITION);
  const [attention, check, benchmark] = [useLongRun(), useLongRun(), useLongRun()];
  // One run would spoil another's times.
  const mayStart = hasWebGpu === true && ![attention, check, benchmark].some((run) => run.running);

  return (
    <>
      <Masthead adapter={adapter} isBroken={breakage !== undefined} />
      <main>
        <Introduction />
        {adapter && <AdapterNotice adapter={adapter} />}
        {breakage && (
          <Problem>
            kvrope has stopped: {breakage}{" "}
            <button type="button" onClick={() => setEngine(new EngineClient())}>
              Start it again
            </button>
          </Problem>
        )}
        <Play
          engine={engine}
          model={model}
          onModel={setModel}
          position={position}
          onPosition={setPosition}
        />
        <Attention model={model} adapter={adapter} run={attention} mayStart={mayStart} />
        <Accuracy engine={engine} model={model} position={position} hasWebGpu={hasWebGpu} />
        <Check run={check} mayStart={mayStart} hasWebGpu={hasWebGpu} />
        <Benchmark engine={engine} adapter={adapter} run={benchmark} mayStart={mayStart} />
        <GetIt />
      </main>
      <footer>
        The kvrope crate, compiled to WebAssembly, with the shaders that it runs everywhere else.
        Nothing that you paste or open leaves this page.
      </footer>
    </>
  );
}
