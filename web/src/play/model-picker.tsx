import type { ModelChoice, ModelFacts } from "../../generated/engine.js";
import { plural } from "../ui/format.js";
import { Choices, Problem } from "../ui/parts.js";
import { type ModelSource, OWN } from "./model-source.js";
import { PRESETS } from "./presets.js";

const PAIRINGS = ["halves", "neighbours"] as const;
const SEQ_LENS = ["4096", "32768", "262144", "1048576"];
const AUTOMATIC = "automatic";

interface Props {
  source: ModelSource;
  model: ModelChoice;
  facts?: ModelFacts;
  refusal?: string;
  layerTypes: string[];
  onChange(model: ModelChoice): void;
}

export function ModelPicker({ source, model, facts, refusal, layerTypes, onChange }: Props) {
  const { name, own, isWaiting } = source;
  return (
    <>
      <div class="field">
        <label for="model">Model</label>
        <select
          id="model"
          value={name}
          onChange={(event) => source.choose(event.currentTarget.value)}
        >
          {[...PRESETS.map(({ name }) => name), OWN].map((name) => (
            <option key={name}>{name}</option>
          ))}
        </select>
        <small>{isWaiting ? "Until then, the last model stays" : describe(facts)}</small>
      </div>
      {name === OWN && <ConfigBox text={own} onChange={source.type} />}
      <Problem>{source.problem ?? (isWaiting ? undefined : refusal)}</Problem>
      {name === OWN && !isWaiting && (
        <Choices
          legend="Pairing"
          options={[AUTOMATIC, ...PAIRINGS]}
          value={model.pairing ?? AUTOMATIC}
          onChange={(name) => onChange({ ...model, pairing: PAIRINGS.find((one) => one === name) })}
        />
      )}
      {layerTypes[0] && (
        <Choices
          legend="Layer type"
          options={layerTypes}
          value={layerTypes.find((one) => one === model.layerType) ?? layerTypes[0]}
          onChange={(layerType) => onChange({ ...model, layerType })}
        />
      )}
      {facts?.seqLen && (
        <div class="field">
          <Choices
            legend="Sequence length"
            options={SEQ_LENS}
            value={String(model.seqLen ?? facts.seqLen)}
            onChange={(tokens) => onChange({ ...model, seqLen: Number(tokens) })}
          />
          <small>This model's rotation depends on the most tokens that a sequence will have.</small>
        </div>
      )}
    </>
  );
}

function describe(facts?: ModelFacts): string {
  if (!facts) return "\u00a0";
  const { heads, headSize, rotated, pairing } = facts;
  return `${plural(heads, "key head")} of ${headSize}, ${rotated} rotated, ${pairing} paired`;
}

function ConfigBox({ text, onChange }: { text: string; onChange: ModelSource["type"] }) {
  return (
    <textarea
      aria-label="config.json"
      placeholder="Paste its text, or drop the file here."
      rows={9}
      spellcheck={false}
      value={text}
      onInput={({ currentTarget: { value }, data }) =>
        // Text that came all at once is a new config. The box drops carriage returns.
        onChange(value, value.trim() !== data?.replaceAll("\r", "").trim())
      }
      onPaste={(event) => {
        const { selectionStart, selectionEnd } = event.currentTarget;
        const pasted = event.clipboardData?.getData("text") ?? "";
        const merged = text.slice(0, selectionStart) + pasted + text.slice(selectionEnd);
        // An object that doesn't fit where the caret stands is a new config, not an edit.
        // The browser itself then replaces all of the text, so that Undo brings it back.
        if (isObject(pasted) && !isObject(merged)) event.currentTarget.select();
      }}
    />
  );
}

function isObject(text: string): boolean {
  try {
    return JSON.parse(text) instanceof Object;
  } catch {
    return false;
  }
}
