import { figure, percent, plural } from "../ui/format.js";
import { type Column, type Measurement, type Pair, pairsOf, shareOfCopy } from "./report.js";

export function FusionChart({ column, operation }: { column: Column; operation: string }) {
  const { family, pairs } = pairsOf(column, operation);
  return (
    <figure class="fusion-chart">
      <figcaption>
        <strong>{column.device}</strong>
        <small>
          {column.origin}, {column.backend}, copies at {figure(column.copy_gbps)} GB/s
        </small>
      </figcaption>
      {pairs.map((pair) => (
        <PairView key={pair.tokens} column={column} pair={pair} />
      ))}
      <small>{family ?? `No unfused ${operation} to compare with.`}</small>
    </figure>
  );
}

function PairView({ column, pair: { tokens, fused, unfused } }: { column: Column; pair: Pair }) {
  const slowest = Math.max(fused?.median_us ?? 0, unfused?.median_us ?? 0);
  const bar = (kind: string, style: string, measurement?: Measurement) =>
    measurement && (
      <div class={`bar ${style}`} title={`${percent(shareOfCopy(column, measurement))} of a copy`}>
        <i role="img" aria-label={kind} style={{ "--share": measurement.median_us / slowest }} />
        {figure(measurement.median_us)} µs
      </div>
    );
  return (
    <div class="pair">
      <span>
        {plural(tokens, "token")}
        {fused && unfused && <strong>{(unfused.median_us / fused.median_us).toFixed(2)}×</strong>}
      </span>
      <div>
        {bar("fused", "ours", fused)}
        {bar("unfused", "baseline", unfused)}
      </div>
    </div>
  );
}
