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
  return (
    <div class="field position">
      <label for="position">Position</label>
      <input
        id="position"
        inputMode="numeric"
        value={count(position)}
        onChange={({ currentTarget }) => {
          const typed = Math.round(Number(currentTarget.value.replaceAll(/[,_\s]/g, "")));
          const taken = Number.isNaN(typed)
            ? position
            : Math.min(Math.max(typed, 0), LAST_POSITION);
          currentTarget.value = count(taken);
          onChange(taken);
        }}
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
