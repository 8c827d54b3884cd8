import { count, figure, percent } from "../ui/format.js";
import { type Column, shareOfCopy } from "./report.js";

const MOST_ROWS = 500;

export function WorkloadTable({ columns }: { columns: Column[] }) {
  const cells = columns.map(cellsOf);
  const names = [...new Set(cells.flatMap((column) => [...column.keys()]))];
  return (
    <details>
      <summary>
        All {count(names.length)} workloads: µs a layer, and share of a copy's speed
      </summary>
      <div class="scrolls">
        <table>
          <thead>
            <tr>
              <th>Workload</th>
              {columns.map(({ device, backend }, index) => (
                <th key={index}>
                  {device} <small>{backend}</small>
                </th>
              ))}
            </tr>
          </thead>
          <tbody>
            {names.slice(0, MOST_ROWS).map((name) => (
              <tr key={name}>
                <th>
                  <code>{name}</code>
                </th>
                {cells.map((column, index) => (
                  <td key={index}>{column.get(name)}</td>
                ))}
              </tr>
            ))}
          </tbody>
        </table>
      </div>
      {names.length > MOST_ROWS && <small>Only the first {MOST_ROWS} are shown.</small>}
    </details>
  );
}

function cellsOf(column: Column): Map<string, string> {
  const cells = new Map<string, string>();
  for (const timed of column.workloads) {
    cells.set(timed.name, `${figure(timed.median_us)} (${percent(shareOfCopy(column, timed))})`);
  }
  for (const { name } of column.failures) cells.set(name, "failed");
  return cells;
}
