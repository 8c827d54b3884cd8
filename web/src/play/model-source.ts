import { useState } from "preact/hooks";
import type { ModelChoice } from "../../generated/engine.js";
import { readText } from "../ui/files.js";
import { sentence } from "../ui/format.js";
import { FIRST_PRESET, PRESETS } from "./presets.js";

export const OWN = "Paste a config.json…";
const MOST_FILE_MIB = 16;

export type ModelSource = ReturnType<typeof useModelSource>;

/** Whether the model is a preset or the visitor's own, whose text outlasts a look at a preset. */
export function useModelSource(model: ModelChoice, onModel: (model: ModelChoice) => void) {
  const [{ name, own, problem }, setState] = useState<{
    name: string;
    own: string;
    problem?: string;
  }>({ name: FIRST_PRESET.name, own: "" });

  /** A pairing or a layer type was chosen for one config, so only an edit of it keeps them. */
  const show = (name: string, own: string, isEdit = false) => {
    setState({ name, own });
    const config = PRESETS.find((preset) => preset.name === name)?.config ?? own;
    if (config.trim()) onModel(isEdit ? { ...model, config } : { config });
  };
  return {
    name,
    own,
    problem,
    /** The box is empty, and the page still shows the model before it. */
    isWaiting: name === OWN && !own.trim(),
    choose: (name: string) => show(name, own),
    type: (text: string, isEdit: boolean) => show(OWN, text, isEdit),
    async open([file]: File[]) {
      try {
        if (file) show(OWN, await readText(file, MOST_FILE_MIB));
      } catch (error) {
        setState({ name, own, problem: `Can't read ${file?.name}: ${sentence(error)}` });
      }
    },
  };
}
