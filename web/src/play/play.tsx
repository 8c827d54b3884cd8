import { useCallback, useState } from "preact/hooks";
import type { CacheContents, ModelChoice, ModelFacts, Preview } from "../../generated/engine.js";
import type { EngineClient, Work } from "../engine/client.js";
import { useAnswer } from "../engine/hooks.js";
import { Choices, Problem, Section } from "../ui/parts.js";
import { ModelPicker } from "./model-picker.js";
import { useModelSource } from "./model-source.js";
import { PositionPicker } from "./position-picker.js";
import { Readback } from "./readback.js";

const DTYPES = "f32 f16 bf16 f8e4m3 f8e5m2 i8 e2m1 q8_0 q5_1 q5_0 q4_1 q4_0 iq4_nl".split(" ");
const FIRST_DTYPE = "q4_0";
export const FIRST_POSITION = 131_072;
/** The cache starts part full, so that there is something to see. */
const FIRST_TOKENS = 32;

const run = (first: number, length: number) => Array.from({ length }, (_, token) => first + token);

interface Props {
  engine: EngineClient;
  model: ModelChoice;
  onModel(model: ModelChoice): void;
  position: number;
  onPosition(position: number): void;
}

export function Play({ engine, model, onModel, position, onPosition }: Props) {
  const source = useModelSource(model, onModel);
  const [chosen, choose] = useState(FIRST_DTYPE);
  const [hadamard, setHadamard] = useState(false);
  const [history, setHistory] = useState(() => run(FIRST_POSITION - FIRST_TOKENS, FIRST_TOKENS));
  const append = (tokens: number) => {
    setHistory([...history, ...run(position, tokens)]);
    onPosition(position + tokens);
  };

  const listFormats = useCallback<Work<string[]>>((api) => api.engineFormats(model), [model]);
  const formats = useAnswer(engine, listFormats);
  // An engine's format that doesn't fit the next model is no longer offered.
  const format = [...DTYPES, ...(formats.value ?? [])].includes(chosen) ? chosen : FIRST_DTYPE;

  const describe = useCallback<Work<ModelFacts>>((api) => api.describeModel(model), [model]);
  const listLayers = useCallback<Work<string[]>>((api) => api.layerTypes(model), [model]);
  const rotate = useCallback<Work<Preview>>(
    (api) => api.preview(model, position),
    [model, position],
  );
  const store = useCallback<Work<CacheContents>>(
    (api) => api.cache(model, { format, hadamard }, history),
    [model, format, hadamard, history],
  );
  const facts = useAnswer(engine, describe);
  const layerTypes = useAnswer(engine, listLayers);
  const preview = useAnswer(engine, rotate);
  const cache = useAnswer(engine, store);
  const isPending = [formats, facts, layerTypes, preview, cache].some(({ pending }) => pending);

  return (
    <Section
      title="Play"
      lead="Made-up keys go through the real kernels, and every value shown is read back from them."
      onFiles={source.open}
    >
      <div class="card play">
        <div class="controls">
          <ModelPicker
            source={source}
            model={model}
            facts={facts.error ? undefined : facts.value}
            refusal={facts.error ?? preview.error}
            layerTypes={layerTypes.value ?? []}
            onChange={onModel}
          />
          <div class="field">
            <Choices legend="Cache type" options={DTYPES} value={format} onChange={choose} />
            {formats.value?.[0] && (
              <Choices
                legend="Or a serving engine's format"
                options={formats.value}
                value={format}
                onChange={choose}
              />
            )}
            <Problem>{!isPending && !facts.error && !preview.error && cache.error}</Problem>
            <label class="toggle">
              <input type="checkbox" checked={hadamard} onChange={() => setHadamard(!hadamard)} />
              Spread outliers with a Hadamard
            </label>
            {hadamard && (
              <small>
                That helps where a block shares a scale, as in q4_0. Expect no gain, or a larger
                error, where each element has an exponent of its own, as in fp8 and e2m1.
              </small>
            )}
          </div>
          <PositionPicker position={position} onChange={onPosition} />
          <div class="buttons">
            <button type="button" class="primary" onClick={() => append(1)}>
              Append a token
            </button>
            <button type="button" aria-label="Append 8 tokens" onClick={() => append(8)}>
              +8
            </button>
            <button type="button" onClick={() => setHistory([])}>
              Clear
            </button>
          </div>
        </div>
        <div class="readback" aria-busy={isPending}>
          <Readback
            preview={preview.error ? undefined : preview.value}
            cache={cache.error ? undefined : cache.value}
          />
        </div>
      </div>
    </Section>
  );
}
