import { count } from "./format.js";

const MOST_FAILURES_LISTED = 200;

export interface Failure {
  name: string;
  error: string;
}

interface Props {
  title: string;
  /** What became of those that didn't fail, such as "passed". */
  verb: string;
  successes: number;
  failures: Failure[];
  /** Absent until it is known. */
  total?: number;
  current?: string;
  running: boolean;
}

export function Progress({ title, verb, successes, failures, total, current, running }: Props) {
  const done = successes + failures.length;
  const counts = `${count(successes)} ${verb}, ${count(failures.length)} failed`;
  const unlisted = failures.length - MOST_FAILURES_LISTED;
  return (
    <div class="progress" data-verdict={failures.length > 0 ? "wrong" : done === total && "right"}>
      <strong>{title}</strong>
      {/* A screen reader hears the end, and not every step on the way. */}
      <output aria-label={title} aria-busy={running}>
        {done === total || running ? counts : `stopped at ${counts}`}
      </output>
      <progress aria-label={`${title}: progress`} max={total ?? 1} value={done} />
      {running && current && total && <small>{`${done + 1} of ${total}: ${current}`}</small>}
      {failures.length > 0 && (
        <ul class="failures">
          {failures.slice(0, MOST_FAILURES_LISTED).map(({ name, error }, index) => (
            <li key={index}>
              <code>{name}</code> {error}
            </li>
          ))}
          {unlisted > 0 && <li>and {count(unlisted)} more</li>}
        </ul>
      )}
    </div>
  );
}
