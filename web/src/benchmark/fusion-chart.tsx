import { figure, percent, plural } from "../ui/format.js";
import { type Column, type Measurement, type Pair, pairsOf, shareOfCopy } from "./report.js";

export function FusionChart({ column, operation }: { column: Column; operation: string }) {
  const { family, pairs } = pairsOf(column, operation);
  const largest = pairs.at(-1)?.fused;
  return (
    <figure class="fusion-chart">
      <figcaption>
        <strong>{column.device}</strong>
        <small>
          {column.origin}, {column.backend}, copies at {figure(column.copy_gbps)}&nbsp;GB/s
        </small>
      </figcaption>
      {pairs.map((pair) => (
        <PairView key={pair.tokens} {...pair} />
      ))}
      <small>
        {family ?? `No unfused ${operation} to compare with`}
        {largest &&
          `. The largest runs fused at ${percent(shareOfCopy(column, largest))} of a copy's speed`}
        .
      </small>
    </figure>
  );
}

function PairView({ tokens, fused, unfused }: Pair) {
  const slowest = Math.max(fused?.median_us ?? 0, unfused?.median_us ?? 0);
  const bar = (kind: string, style: string, measurement?: Measurement) =>
    measurement && (
      <div class={`bar ${style}`}>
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
