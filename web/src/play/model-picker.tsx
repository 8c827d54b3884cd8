import { useState } from "preact/hooks";
import type { ModelChoice, ModelFacts } from "../../generated/engine.js";
import { plural } from "../ui/format.js";
import { Choices } from "../ui/parts.js";
import { FIRST_PRESET, PRESETS } from "./presets.js";

const OWN = "Paste a config.json…";
const AUTOMATIC = "automatic";

interface Props {
  model: ModelChoice;
  /** Absent while the config is refused. */
  facts?: ModelFacts;
  onChange(model: ModelChoice): void;
}

export function ModelPicker({ model, facts, onChange }: Props) {
  const [name, setName] = useState(FIRST_PRESET.name);
  const choose = (chosen: string) => {
    setName(chosen);
    const preset = PRESETS.find(({ name }) => name === chosen);
    if (preset) onChange({ config: preset.config });
  };
  return (
    <>
      <div class="field">
        <label for="model">Model</label>
        <select id="model" value={name} onChange={(event) => choose(event.currentTarget.value)}>
          {[...PRESETS.map(({ name }) => name), OWN].map((name) => (
            <option key={name}>{name}</option>
          ))}
        </select>
        <small>
          {facts
            ? `${plural(facts.heads, "key head")} of ${facts.headSize}, ` +
              `${facts.rotated} rotated, ${facts.pairing} pairs`
            : "\u00a0"}
        </small>
      </div>
      {name === OWN && (
        <>
          <textarea
            aria-label="config.json"
            rows={9}
            spellcheck={false}
            value={model.config}
            onInput={(event) =>
              onChange({ config: event.currentTarget.value, pairing: model.pairing })
            }
          />
          <Choices
            legend="Pairing"
            options={[AUTOMATIC, "neox", "normal"]}
            value={model.pairing ?? AUTOMATIC}
            onChange={(pairing) =>
              onChange({ ...model, pairing: pairing === AUTOMATIC ? undefined : pairing })
            }
          />
        </>
      )}
      {facts?.layerTypes[0] && (
        <Choices
          legend="Layer type"
          options={facts.layerTypes}
          value={model.layerType ?? facts.layerTypes[0]}
          onChange={(layerType) => onChange({ ...model, layerType })}
        />
      )}
    </>
  );
}
