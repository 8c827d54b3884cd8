import { useState } from "preact/hooks";
import { count } from "../ui/format.js";

export const LAST_POSITION = 10_000_000;
const STOPS_A_DECADE = 24;

/** Round positions that lie evenly on a logarithmic slider. */
const STOPS = [
  ...new Set(
    Array.from({ length: Math.log10(LAST_POSITION) * STOPS_A_DECADE + 1 }, (_, stop) =>
      Math.round(Number((10 ** (stop / STOPS_A_DECADE)).toPrecision(2))),
    ),
  ).add(0),
].sort((a, b) => a - b);

interface Props {
  position: number;
  onChange(position: number): void;
}

export function PositionPicker({ position, onChange }: Props) {
  const [draft, setDraft] = useState<string>();
  const commit = (text: string) => {
    const typed = Math.round(Number(text.replaceAll(/[,_\s]/g, "")));
    if (!Number.isNaN(typed)) onChange(Math.min(Math.max(typed, 0), LAST_POSITION));
    setDraft(undefined);
  };
  return (
    <div class="field position">
      <label for="position">Position</label>
      <input
        id="position"
        inputMode="numeric"
        value={draft ?? count(position)}
        onInput={(event) => setDraft(event.currentTarget.value)}
        onChange={(event) => commit(event.currentTarget.value)}
        onBlur={() => setDraft(undefined)}
      />
      <input
        type="range"
        aria-label="Position, on a logarithmic scale"
        aria-valuetext={count(position)}
        max={STOPS.length - 1}
        value={STOPS.findLastIndex((stop) => stop <= position)}
        onInput={(event) => onChange(STOPS[event.currentTarget.valueAsNumber] ?? 0)}
      />
      <small>0</small>
      <small>10 million</small>
    </div>
  );
}
