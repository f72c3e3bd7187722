// The horizon, its tilt and a drawn skyline. Heights are those of a level camera, which the tilt then shears.

import { GUIDES, addDragHandler, clamp, formatPercent, roundValue, snapToGuide } from "./frame.js";
import { computeTiltOffset, createSkylinePath, getElement } from "./results.js";

function computeMedian(values) {
  const sorted = values.toSorted((first, second) => first - second);
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
}

export class Horizon {
  /** `getAspect` returns the frame's current aspect ratio. */
  constructor(frame, getAspect, adapter) {
    const [line, field] = ["horizon", "horizon-field"].map(getElement);
    Object.assign(this, { frame, line, field, getAspect, adapter, presets: getElement("presets").children, tilt: 0 });
    this.offsets = null; // of the drawn skyline from the horizon, at the centres of the adapter's columns
    this.photoSkyline = null; // shown instead, while images follow a reference photo
    addDragHandler(frame, frame, (start) => {
      line.focus({ preventScroll: true }); // Ctrl+Z must not reach the prompt
      if (getElement("draw-skyline")?.checked) return this.startStroke(start);
      return (point) => this.setValue(snapToGuide(this.removeTilt(point)));
    });
    line.addEventListener("keydown", (event) => {
      const next = {
        ArrowUp: this.value - (event.shiftKey ? 0.001 : 0.01),
        ArrowDown: this.value + (event.shiftKey ? 0.001 : 0.01),
        PageUp: GUIDES.findLast((guide) => roundValue(guide) < roundValue(this.value)) ?? this.value,
        PageDown: GUIDES.find((guide) => roundValue(guide) > roundValue(this.value)) ?? this.value,
        Home: Number(field.min),
        End: Number(field.max),
      }[event.key];
      if (next === undefined) return;
      event.preventDefault();
      this.setValue(next);
    });
    field.addEventListener("change", () => this.setValue(field.value === "" ? this.value : field.valueAsNumber));
    for (const button of this.presets) button.addEventListener("click", () => this.setValue(Number(button.value)));
    getElement("clear-skyline")?.addEventListener("click", () => {
      this.offsets = null;
      this.setValue(this.value);
    });
    this.tiltInputs = ["tilt", "tilt-field"].map(getElement).filter(Boolean);
    for (const input of this.tiltInputs) {
      Object.assign(input, { min: -adapter.max_tilt, max: adapter.max_tilt });
      input.addEventListener(input.type === "range" ? "input" : "change", () => this.setTilt(input.valueAsNumber || 0));
    }
    getElement("level")?.addEventListener("click", () => this.setTilt(0));
    this.setValue(1 / 3);
    this.setTilt(0);
  }

  get outline() {
    return this.offsets?.map((offset) => clamp(this.value + offset, 0, 1)) ?? null;
  }

  /** The heights from edge to edge that a request takes. The server interpolates them back to `outline`. */
  get skyline() {
    const { outline } = this;
    return outline && [outline[0], ...outline.flatMap((y, column) => [y, (y + (outline[column + 1] ?? y)) / 2])];
  }

  /** Apply the user's `value`. */
  setValue(value) {
    this.showValue(roundValue(clamp(value, Number(this.field.min), Number(this.field.max))));
    this.onChange?.();
  }

  /** Apply the value of a photo or a result, which is not rounded. */
  showValue(value) {
    this.value = value;
    this.line.ariaValueNow = roundValue(value);
    this.line.firstElementChild.textContent = this.field.value = value.toFixed(3);
    for (const button of this.presets) button.ariaPressed = Number(button.value) === roundValue(value);
    this.renderFrame();
  }

  setTilt(degrees) {
    this.tilt = clamp(degrees, -this.adapter.max_tilt, this.adapter.max_tilt);
    for (const input of this.tiltInputs) input.value = this.tilt;
    this.renderFrame();
  }

  showPhotoSkyline(heights) {
    this.photoSkyline = heights;
    this.renderFrame();
  }

  removeTilt({ x, y }) {
    return y - computeTiltOffset(x, this.tilt, this.getAspect());
  }

  /** Return the drag callback that redraws the columns under the pointer. The horizon is their median. */
  startStroke(start) {
    const count = this.adapter.outline_points;
    const heights = this.outline ?? Array(count).fill(this.value);
    const getColumn = ({ x }) => clamp(Math.floor(x * count), 0, count - 1);
    let previous = start;
    return (point) => {
      const [first, last] = [previous, point].map(getColumn);
      const [from, to] = [previous, point].map((end) => clamp(this.removeTilt(end), 0, 1));
      for (let column = Math.min(first, last); column <= Math.max(first, last); column++) {
        heights[column] = first === last ? to : from + ((to - from) * (column - first)) / (last - first);
      }
      previous = point;
      const median = computeMedian(heights);
      this.offsets = heights.map((y) => y - median);
      this.setValue(median);
    };
  }

  renderFrame() {
    const [aspect, outline] = [this.getAspect(), this.photoSkyline ? null : this.outline];
    this.frame.style.setProperty("--horizon", formatPercent(this.value));
    this.frame.style.setProperty("--tilt", `${this.tilt}deg`);
    getElement("skyline").setAttribute("d", createSkylinePath(this.photoSkyline ?? outline ?? [], this.tilt, aspect));
    const edge = (outline ? this.skyline : [this.value, this.value]).map((y, index, { length }) => {
      const x = index / (length - 1);
      return `${formatPercent(x)} ${formatPercent(y + computeTiltOffset(x, this.tilt, aspect))}`;
    });
    getElement("ground").style.clipPath = `polygon(${edge}, 100% 200%, 0 200%)`;
    getElement("clear-skyline")?.toggleAttribute("disabled", !this.offsets && !this.photoSkyline);
  }
}
