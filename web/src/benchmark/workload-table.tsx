import { count, figure, percent } from "../ui/format.js";
import type { Failure } from "../ui/progress.js";
import { type Column, type Measurement, runtimeOf, shareOfCopy } from "./report.js";

const MOST_ROWS = 500;

export function WorkloadTable({ columns }: { columns: Column[] }) {
  const cells = columns.map(cellsOf);
  const all = columns.flatMap(({ workloads, failures }) => [...workloads, ...failures]);
  const rows = [...new Map(all.map((row) => [row.name, row])).values()];
  return (
    <details>
      <summary>All {count(rows.length)} workloads: µs a layer, and share of a copy's speed</summary>
      <div class="scrolls">
        <table>
          <thead>
            <tr>
              <th>Workload</th>
              {columns.map((column, index) => (
                <th key={index}>
                  {column.device}
                  <small>{`${runtimeOf(column)}, ${column.origin}`}</small>
                </th>
              ))}
            </tr>
          </thead>
          <tbody>
            {rows.slice(0, MOST_ROWS).map((row) => (
              <tr key={row.name}>
                <th>
                  <code>
                    {row.name.split(/(?<=\/)/).flatMap((part) => [part, <wbr key={part} />])}
                  </code>
                </th>
                {cells.map((cell, index) => (
                  <td key={index}>{cell(row)}</td>
                ))}
              </tr>
            ))}
          </tbody>
        </table>
      </div>
      {rows.length > MOST_ROWS && <small>Only the first {MOST_ROWS} are shown.</small>}
    </details>
  );
}

const familyOf = (name: string) => name.slice(0, name.lastIndexOf("/") + 1);

/** Devices shrink workloads to fit, so a size that one lacks gets its nearest, which is named. */
function cellsOf(column: Column): (row: Measurement | Failure) => string | undefined {
  const failed = new Set(column.failures.map(({ name }) => name));
  const families = new Map<string, Measurement[]>();
  for (const timed of column.workloads) {
    const family = families.get(familyOf(timed.name)) ?? [];
    families.set(familyOf(timed.name), family);
    family.push(timed);
  }
  return (row) => {
    if (failed.has(row.name)) return "failed";
    const family = families.get(familyOf(row.name)) ?? [];
    const same = family.find(({ name }) => name === row.name);
    const timed = same ?? ("bytes" in row ? nearest(family, row.bytes) : undefined);
    if (!timed) return undefined;
    const cell = `${figure(timed.median_us)} (${percent(shareOfCopy(column, timed))})`;
    return same ? cell : `${cell} at ${timed.name.slice(familyOf(timed.name).length)}`;
  };
}

function nearest(family: Measurement[], bytes: number): Measurement | undefined {
  const distance = (timed: Measurement) => Math.abs(Math.log(timed.bytes / bytes));
  return [...family].sort((a, b) => distance(a) - distance(b))[0];
}
