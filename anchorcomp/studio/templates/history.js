// Undoes changes to the composition, and keeps the controls across a reload.

import { getElement } from "./results.js";

const MAX_UNDO_COUNT = 50;
const TEXT_INPUTS = "textarea, input:not([type=radio], [type=range], [type=checkbox], [type=file])";

export class History {
  constructor(controls) {
    const { name, controls: names, classes, defaults } = controls.adapter;
    Object.assign(this, { controls, snapshots: [], storageKey: JSON.stringify(["state", name, names, classes, defaults]) });
    // These events precede every edit. A snapshot that no edit follows is skipped by `undoEdit`.
    for (const type of ["pointerdown", "keydown"]) {
      getElement("compose").addEventListener(type, (event) => event.repeat || event.target.closest("form") || this.saveSnapshot(), true);
    }
    getElement("undo")?.addEventListener("click", () => this.undoEdit());
    document.addEventListener("keydown", (event) => {
      const isUndo = (event.ctrlKey || event.metaKey) && !event.shiftKey && event.key.toLowerCase() === "z";
      if (!isUndo || event.target.matches(TEXT_INPUTS)) return;
      event.preventDefault();
      this.undoEdit();
    });
    this.restoreState();
    window.addEventListener("pagehide", () => this.saveState());
    document.addEventListener("visibilitychange", () => this.saveState()); // a phone may discard a tab without pagehide
  }

  serializeComposition() {
    return JSON.stringify(this.controls.getComposition());
  }

  /** With `hasFields`, undoing also restores the prompt and the settings. */
  saveSnapshot(hasFields = false) {
    const [composition, last] = [this.serializeComposition(), this.snapshots.at(-1)];
    if (!hasFields && composition === last?.composition) return;
    this.snapshots = [...this.snapshots.slice(1 - MAX_UNDO_COUNT), { composition, fields: hasFields && this.controls.getFields() }];
  }

  undoEdit() {
    const current = this.serializeComposition();
    const index = this.snapshots.findLastIndex(({ composition, fields }) => fields || composition !== current);
    if (index < 0) return;
    const [{ composition, fields }] = this.snapshots.splice(index);
    this.controls.setComposition(JSON.parse(composition));
    if (fields) this.controls.setFields(fields);
  }

  /** Session storage ends with the tab. Local storage would reach the next account to use this port. */
  saveState() {
    sessionStorage.setItem(this.storageKey, JSON.stringify([this.controls.getComposition(), this.controls.getFields()]));
  }

  restoreState() {
    const [composition, fields] = JSON.parse(sessionStorage.getItem(this.storageKey)) ?? [];
    if (!composition) return;
    this.controls.setFields(fields);
    this.controls.setComposition(composition);
  }
}
