// Dragging in the frame, and the subject control. Lengths are fractions of the frame, from its top left.

export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
export const formatPercent = (fraction) => `${fraction * 100}%`;

export const GUIDES = [1 / 3, 1 / 2, 2 / 3];
const SNAP_DISTANCE = 0.012;
const MIN_SUBJECT_SIDE = 0.04;
const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

export const snapToGuide = (value) => GUIDES.find((guide) => Math.abs(guide - value) < SNAP_DISTANCE) ?? value;
export const roundValue = (value) => Math.round(value * 1000) / 1000;

function positionElement(element, { x, y, width, height }) {
  Object.assign(element.style, {
    left: formatPercent(x - width / 2),
    top: formatPercent(y - height / 2),
    width: formatPercent(width),
    height: formatPercent(height),
  });
}

/** `startDrag(point, event)` returns the callback for each point of the drag, including the first. */
export function addDragHandler(element, frame, startDrag) {
  element.addEventListener("pointerdown", (downEvent) => {
    if (downEvent.button !== 0) return;
    downEvent.preventDefault();
    downEvent.stopPropagation();
    const getPoint = (event) => {
      const { left, top, width, height } = frame.getBoundingClientRect();
      return { x: (event.clientX - left) / width, y: (event.clientY - top) / height };
    };
    const onMove = startDrag(getPoint(downEvent), downEvent);
    element.setPointerCapture(downEvent.pointerId);
    element.onpointermove = (event) => onMove(getPoint(event));
    element.onlostpointercapture = () => (element.onpointermove = null);
    onMove(getPoint(downEvent));
  });
}

export class Subject {
  constructor(frame, element, readout, toggle) {
    Object.assign(this, { element, readout, toggle });
    toggle.addEventListener("change", () => this.setEnabled(toggle.checked));
    addDragHandler(element, frame, (start, { target }) => {
      element.focus({ preventScroll: true });
      const box = this.value;
      if (target.dataset.corner) return (point) => this.moveCorner(box, target.dataset.corner, point);
      return ({ x, y }) => this.setValue({ ...box, x: snapToGuide(box.x + x - start.x), y: snapToGuide(box.y + y - start.y) });
    });
    element.addEventListener("keydown", (event) => {
      if (!(event.key in ARROW_DIRECTIONS)) return;
      event.preventDefault();
      const [deltaX, deltaY] = ARROW_DIRECTIONS[event.key].map((step) => step * 0.01);
      const { x, y, width, height } = this.value;
      if (event.shiftKey) this.setValue({ x, y, width: width + deltaX, height: height + deltaY });
      else this.setValue({ x: x + deltaX, y: y + deltaY, width, height });
    });
    this.setValue({ x: 2 / 3, y: 1 / 3, width: 0.16, height: 0.36 });
  }

  setEnabled(isEnabled) {
    this.toggle.checked = isEnabled;
    this.element.hidden = this.readout.hidden = !isEnabled;
  }

  /** Move one corner of `box` to `point`. The opposite corner stays. */
  moveCorner(box, corner, point) {
    const resizeAxis = (centre, side, sign, to) => {
      const fixed = centre - (sign * side) / 2;
      const length = Math.max(sign * (clamp(to, 0, 1) - fixed), MIN_SUBJECT_SIDE);
      return [fixed + (sign * length) / 2, length];
    };
    const [x, width] = resizeAxis(box.x, box.width, corner.includes("e") ? 1 : -1, point.x);
    const [y, height] = resizeAxis(box.y, box.height, corner.includes("s") ? 1 : -1, point.y);
    this.setValue({ x, y, width, height });
  }

  setValue(box) {
    const [width, height] = [box.width, box.height].map((side) => roundValue(clamp(side, MIN_SUBJECT_SIDE, 1)));
    const [x, y] = [[box.x, width], [box.y, height]].map(([centre, side]) => clamp(roundValue(centre), side / 2, 1 - side / 2));
    this.value = { x, y, width, height };
    positionElement(this.element, this.value);
    this.readout.textContent = `at ${x.toFixed(2)}, ${y.toFixed(2)}; ${width.toFixed(2)} × ${height.toFixed(2)}`;
  }
}
