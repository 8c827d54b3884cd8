import type { FormatRow } from "../../generated/engine.js";
import { figure, percent } from "../ui/format.js";

/** Each time is also given as a speed-up over the first row's. */
export function FormatTable({ rows }: { rows: FormatRow[] }) {
  const first = rows[0]?.micros;
  const most = (of: (row: FormatRow) => number) => Math.max(...rows.map(of));
  const [bytes, micros, error] = [
    most((row) => row.bytes),
    most((row) => row.micros ?? 0),
    most((row) => row.relativeError),
  ];
  return (
    <table class="formats">
      <thead>
        <tr>
          <th>Format</th>
          <th>Cache</th>
          <th>Time for a token</th>
          <th>Error</th>
        </tr>
      </thead>
      <tbody>
        {rows.map((row) => (
          <tr key={row.format}>
            <th>
              <code>{row.format}</code>
            </th>
            <td class="ours" style={{ "--share": row.bytes / bytes }}>
              {figure(row.bytes / 2 ** 20)} MiB
            </td>
            <td class="ours" style={{ "--share": (row.micros ?? 0) / micros }}>
              {row.micros ? `${figure(row.micros)} µs` : row.problem}{" "}
              {first && row.micros && <small>{(first / row.micros).toFixed(2)}×</small>}
            </td>
            <td class="baseline" style={{ "--share": row.relativeError / error }}>
              {percent(row.relativeError)}
            </td>
          </tr>
        ))}
      </tbody>
    </table>
  );
}
