import { useState } from "preact/hooks";
import { count } from "../ui/format.js";
import { Problem } from "../ui/parts.js";

const LAST_POSITION = 10_000_000;
const STOPS_A_DECADE = 24;
const EXPONENTS: Record<string, number | undefined> = { k: 3, m: 6, million: 6 };

/** Round positions that lie evenly on a logarithmic slider. */
const STOPS = [
  ...new Set(
    Array.from({ length: Math.log10(LAST_POSITION) * STOPS_A_DECADE + 1 }, (_, stop) =>
      Math.round(Number((10 ** (stop / STOPS_A_DECADE)).toPrecision(2))),
    ),
  ).add(0),
].sort((a, b) => a - b);

/** Takes 131,072, 131.072, 1.5M, 1,5M and 10 million, and gives nothing for what is no position. */
function parse(text: string): number | undefined {
  const bare = text.toLowerCase().replaceAll(/[_\s]/g, "");
  const [, number = "NaN", unit = ""] = /^([\d.,]+)(k|m|million)?$/.exec(bare) ?? [];
  // Before a unit, a point is always a decimal one.
  const grouped = unit ? /^\d{1,3}(,\d{3})+$/ : /^\d{1,3}([.,]\d{3})+$/;
  const plain = grouped.test(number) ? number.replaceAll(/[.,]/g, "") : number.replace(",", ".");
  const position = Number(`${plain}e${EXPONENTS[unit] ?? 0}`);
  return Number.isInteger(position) && position <= LAST_POSITION ? position : undefined;
}

interface Props {
  position: number;
  onChange(position: number): void;
}

export function PositionPicker({ position, onChange }: Props) {
  const [draft, setDraft] = useState<string>();
  const [refusedAt, setRefusedAt] = useState<number>();
  const commit = (text: string) => {
    const typed = parse(text);
    setRefusedAt(typed === undefined ? position : undefined);
    if (typed !== undefined) onChange(typed);
    setDraft(undefined);
  };
  return (
    <div class="field position">
      <label for="position">Position</label>
      <input
        id="position"
        type="text"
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
      <Problem>
        {refusedAt === position &&
          "Type a whole number from 0 to 10 million, such as 4096, 128k or 1.5M."}
      </Problem>
    </div>
  );
}
