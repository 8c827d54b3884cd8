import { useCallback } from "preact/hooks";
import type { AccuracyPoint, ModelChoice } from "../../generated/engine.js";
import type { EngineClient, Work } from "../engine/client.js";
import { useAnswer } from "../engine/hooks.js";
import { count, figure } from "../ui/format.js";
import { NeedsWebGpu, Section, Stat } from "../ui/parts.js";
import { ErrorChart } from "./error-chart.js";

interface Props {
  engine: EngineClient;
  model: ModelChoice;
  position: number;
  hasWebGpu?: boolean;
}

export function Accuracy({ engine, model, position, hasWebGpu }: Props) {
  const measure = useCallback<Work<AccuracyPoint[]>>((api) => api.accuracy(model), [model]);
  const { value, error, pending } = useAnswer(engine, hasWebGpu ? measure : undefined);
  const points = (!error && value) || [];
  const measureHere = useCallback<Work<AccuracyPoint>>(
    (api) => api.accuracyAt(model, position),
    [model, position],
  );
  const here = useAnswer(engine, hasWebGpu ? measureHere : undefined);
  const mark = here.error ? undefined : here.value;
  const note = mark && `error at ${count(mark.position)}`;
  return (
    <Section
      title="Accuracy"
      lead="The rotation of the model above, measured now on this adapter against f64 angles."
    >
      {hasWebGpu === false ? (
        <NeedsWebGpu />
      ) : (
        <div class="card accuracy" aria-busy={pending || here.pending}>
          <div class="controls">
            <dl class="stats">
              <Stat label="kvrope" value={mark && figure(mark.kvrope)} note={note} />
              <Stat label="Plain f32 angles" value={mark && figure(mark.plain)} note={note} />
            </dl>
            <p>
              An f32 angle has 24 bits, so <code>position × frequency</code> loses a digit each time
              the context grows tenfold. kvrope multiplies 64-bit fractions of a turn, which wrap
              round exactly.
            </p>
            <p>At small positions, the plain shader's error is that of this adapter's own sine.</p>
            {error && <p class="notice">Not measured: {error}</p>}
          </div>
          <div>
            <ErrorChart points={points} mark={mark} />
            <details>
              <summary>The figures</summary>
              <table>
                <thead>
                  <tr>
                    <th>Position</th>
                    <th>kvrope</th>
                    <th>Plain f32 angles</th>
                  </tr>
                </thead>
                <tbody>
                  {points.map(({ position, kvrope, plain }) => (
                    <tr key={position}>
                      <th>{count(position)}</th>
                      <td>{figure(kvrope)}</td>
                      <td>{figure(plain)}</td>
                    </tr>
                  ))}
                </tbody>
              </table>
            </details>
          </div>
        </div>
      )}
    </Section>
  );
}
