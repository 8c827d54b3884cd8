import { useEffect, useState } from "preact/hooks";
import { sentence } from "../ui/format.js";
import { Closed, EngineClient, type Work } from "./client.js";

export interface Answer<T> {
  /** The latest that there was, which outlasts an error. */
  value?: T;
  error?: string;
  pending: boolean;
}

/** Runs `work` whenever it changes, but skips any that is outdated before its turn. */
export function useAnswer<T>(engine: EngineClient, work: Work<T> | undefined): Answer<T> {
  const [answer, setAnswer] = useState<{ value?: T; error?: string; to?: Work<T> }>({});
  useEffect(() => {
    if (!work) return;
    let outdated = false;
    engine
      .call(async (api) => outdated || setAnswer({ value: await work(api), to: work }))
      .catch((error) => setAnswer(({ value }) => ({ value, error: sentence(error), to: work })));
    return () => {
      outdated = true;
    };
  }, [engine, work]);
  return { value: answer.value, error: answer.error, pending: answer.to !== work };
}

export interface LongRun {
  running: boolean;
  /** Why the last run ended early, unless it was stopped. */
  error?: string;
  start(job: (engine: EngineClient) => Promise<void>): Promise<void>;
  stop(): void;
}

/** Gives each run a worker and a device of its own, so that it can be stopped at any moment. */
export function useLongRun(): LongRun {
  const [{ engine, error }, setState] = useState<{ engine?: EngineClient; error?: string }>({});
  return {
    running: engine !== undefined,
    error,
    async start(job) {
      const engine = new EngineClient();
      setState({ engine });
      try {
        await job(engine);
        setState({});
      } catch (error) {
        setState(error instanceof Closed ? {} : { error: sentence(error) });
      } finally {
        engine.close();
      }
    },
    stop: () => engine?.close(),
  };
}
