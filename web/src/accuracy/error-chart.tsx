import type { AccuracyPoint } from "../../generated/engine.js";
import { count, figure } from "../ui/format.js";

const POSITION_LABELS = ["1", "10", "100", "1k", "10k", "100k", "1M", "10M"];
const [LEAST_DECADE, MOST_DECADE] = [-8, 0.5];
const ERROR_TICKS = [1e-8, 1e-6, 1e-4, 1e-2, 1];
const SERIES = ["plain", "kvrope"] as const;

// Coordinates are percentages, so that the chart stretches and its text doesn't.
const x = (position: number) =>
  `${(100 * Math.log10(position || 1)) / (POSITION_LABELS.length - 1)}%`;

function y(error: number): string {
  const decade = Number.isNaN(error) ? MOST_DECADE : Math.log10(error);
  const depth = (MOST_DECADE - decade) / (MOST_DECADE - LEAST_DECADE);
  return `${100 * Math.min(Math.max(depth, 0), 1)}%`;
}

const classOf = (series: string) => (series === "kvrope" ? "series ours" : "series baseline");

export function ErrorChart({ points, mark }: { points: AccuracyPoint[]; mark?: AccuracyPoint }) {
  return (
    <figure class="error-chart">
      <figcaption>
        <strong>Largest error against position</strong>
        <span class="key baseline">plain f32 angles</span>
        <span class="key ours">kvrope</span>
      </figcaption>
      <svg role="img" aria-label="Error against position, both on logarithmic scales">
        {ERROR_TICKS.map((error) => (
          <g key={error} class="tick">
            <line x2="100%" y1={y(error)} y2={y(error)} />
            <text x={-10} y={y(error)} dy="0.35em" text-anchor="end">
              {figure(error).replace(".0e", "e")}
            </text>
          </g>
        ))}
        {POSITION_LABELS.map((label, decade) => (
          <text key={label} x={x(10 ** decade)} y="100%" dy={20} text-anchor="middle">
            {label}
          </text>
        ))}
        {SERIES.map((series) => (
          <g key={series} class={classOf(series)}>
            {points.map((point, index) => {
              const next = points[index + 1] ?? point;
              const [x1, y1] = [x(point.position), y(point[series])];
              return (
                <g key={point.position}>
                  <line x1={x1} y1={y1} x2={x(next.position)} y2={y(next[series])} />
                  <circle cx={x1} cy={y1} r={2.5} />
                </g>
              );
            })}
          </g>
        ))}
        {mark && (
          <g class="mark">
            <line x1={x(mark.position)} x2={x(mark.position)} y2="100%" />
            <text x={x(mark.position)} dy={-6} text-anchor={mark.position > 1e6 ? "end" : "middle"}>
              {count(mark.position)}
            </text>
            {SERIES.map((series) => (
              <circle
                key={series}
                class={classOf(series)}
                cx={x(mark.position)}
                cy={y(mark[series])}
                r={5}
              />
            ))}
          </g>
        )}
      </svg>
    </figure>
  );
}
