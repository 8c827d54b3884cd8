import { useState } from "preact/hooks";
import type { LongRun } from "../engine/hooks.js";
import { FileButton, NeedsWebGpu, Problem, RunButton, Section } from "../ui/parts.js";
import { Progress } from "../ui/progress.js";
import { emptyTally, replay, type Tally } from "./replay.js";

interface Props {
  run: LongRun;
  mayStart: boolean;
  hasWebGpu?: boolean;
}

export function Check({ run, mayStart, hasWebGpu }: Props) {
  const [tallies, setTallies] = useState<Tally[]>([]);
  const [thinsFiles, setThinsFiles] = useState(false);
  const [tooEarly, setTooEarly] = useState<string>();
  const start = (files: (File | undefined)[], subset: boolean) =>
    run.start(async (engine) => {
      setTooEarly(undefined);
      setTallies(files.map(emptyTally));
      for (const [index, file] of files.entries()) {
        for await (const tally of replay(engine, subset, file)) {
          setTallies((tallies) => tallies.with(index, tally));
        }
      }
    });
  const onFiles = mayStart ? (files: File[]) => start(files, thinsFiles) : undefined;
  return (
    <Section
      title="Check"
      lead="Is it right on your GPU? Every operation, type and layout, against the CPU reference."
      onFiles={onFiles ?? ((files) => setTooEarly(files.map(({ name }) => name).join(", ")))}
    >
      {hasWebGpu === false ? (
        <NeedsWebGpu />
      ) : (
        <div class="card stack" aria-busy={run.running}>
          <div class="buttons">
            <RunButton run={run} onStart={mayStart ? () => start([undefined], true) : undefined}>
              Run a quick check
            </RunButton>
            <button type="button" disabled={!mayStart} onClick={() => start([undefined], false)}>
              Run every case
            </button>
            <FileButton onFiles={onFiles}>Open case files…</FileButton>
            <small>or drop them here.</small>
            <label class="toggle">
              <input
                type="checkbox"
                checked={thinsFiles}
                onChange={() => setThinsFiles(!thinsFiles)}
              />
              Check files quickly too
            </label>
          </div>
          <small>
            These are the cases of <code>kvrope check</code>. A quick check takes only enough of
            them to cover each kernel family, type and stage. All of them take minutes.
          </small>
          <Problem>
            {tooEarly && `Didn't check ${tooEarly}: another run was under way. Try again after it.`}
          </Problem>
          <Problem>{run.error && `The check ended early: ${run.error}`}</Problem>
          {tallies.map(({ error, ...tally }, index) =>
            error ? (
              <Problem key={index}>{`Can't run ${tally.title}: ${error}`}</Problem>
            ) : (
              <Progress key={index} verb="passed" running={run.running} {...tally} />
            ),
          )}
        </div>
      )}
    </Section>
  );
}
