import { useState } from "preact/hooks";
import type { EngineClient, Work } from "../engine/client.js";
import { useAnswer } from "../engine/hooks.js";
import { readText } from "../ui/files.js";
import { sentence } from "../ui/format.js";
import { type Column, columnsOf } from "./report.js";

const MOST_FILE_MIB = 16;
const MOST_RUNS = 24;
const MOST_WORKLOADS_A_RUN = 1000;

const readProjectReports: Work<Column[]> = async (api) => {
  const reports: unknown[] = await (await fetch("reports.json")).json();
  const checked = reports.map((report) => api.normaliseReport(JSON.stringify(report)));
  return (await Promise.all(checked)).flatMap((json) => columnsOf(json, "the project's report"));
};

/** The project's reports, after those that the visitor adds. */
export function useOtherReports(engine: EngineClient) {
  const project = useAnswer(engine, readProjectReports);
  const [added, setAdded] = useState<Column[]>([]);
  const [problems, setProblems] = useState<string[]>([]);

  async function add(files: File[]) {
    const [columns, problems] = [[...added], [] as string[]];
    for (const file of files) {
      try {
        const text = await readText(file, MOST_FILE_MIB);
        const more = columnsOf(await engine.call((api) => api.normaliseReport(text)), file.name);
        requireRoom(columns, more);
        columns.push(...more);
      } catch (error) {
        problems.push(`Can't show ${file.name}: ${sentence(error)}`);
      }
    }
    setAdded(columns);
    setProblems(problems);
  }

  const projectProblems = project.error
    ? [`Can't show the project's reports: ${project.error}`]
    : [];
  return {
    columns: [...added, ...(project.value ?? [])],
    problems: [...projectProblems, ...problems],
    add,
  };
}

function requireRoom(shown: Column[], more: Column[]) {
  if (more.length === 0) throw new Error("it holds no run");
  if (shown.length + more.length > MOST_RUNS) {
    throw new Error(`the page shows at most ${MOST_RUNS} added runs`);
  }
  if (more.some((run) => run.workloads.length + run.failures.length > MOST_WORKLOADS_A_RUN)) {
    throw new Error(`the page shows at most ${MOST_WORKLOADS_A_RUN} workloads a run`);
  }
}
