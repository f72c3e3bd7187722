// The layout editor: a square grid of class numbers, where 0 is unlabelled, stretched over the frame.

import { addDragHandler } from "./frame.js";
import { cloneTemplate } from "./results.js";

const EDGE_SNAP_DISTANCE = 0.03; // a box that ends this near the frame's edge extends to it

const snapToEdge = (position) => (position < EDGE_SNAP_DISTANCE ? 0 : position > 1 - EDGE_SNAP_DISTANCE ? 1 : position);
const isBetween = (position, from, to) => (position - snapToEdge(from)) * (position - snapToEdge(to)) <= 0;

export class LayoutEditor {
  /** `classes` holds names and colours; `toolbar` contains the palette and the buttons. */
  constructor(canvas, toolbar, classes, size) {
    Object.assign(this, { canvas, toolbar, classes, size, cells: new Uint16Array(size * size) });
    canvas.width = canvas.height = size;
    const getSelection = (name) => toolbar.querySelector(`[name=${name}]:checked`).value;
    addDragHandler(canvas, canvas, (start) => {
      canvas.focus({ preventScroll: true }); // Ctrl+Z must not reach the prompt
      const [cellsBefore, tool] = [this.cells.slice(), getSelection("tool")];
      const classNumber = tool === "eraser" ? 0 : Number(getSelection("class"));
      let previous = start;
      return (point) => {
        if (tool === "box") {
          this.cells.set(cellsBefore);
          this.fillCells(classNumber, (x, y) => isBetween(x, start.x, point.x) && isBetween(y, start.y, point.y));
        } else this.fillCells(classNumber, this.createStrokeTest(previous, point));
        previous = point;
      };
    });
    toolbar.querySelector("#clear").addEventListener("click", () => this.setValue(null));
    this.addPalette();
  }

  get value() {
    return this.cells.some(Boolean) ? Array.from(this.cells) : null;
  }

  setValue(cells) {
    this.cells.fill(0).set(cells ?? []);
    this.renderCells();
  }

  addPalette() {
    const labels = this.classes.map(({ name, colour }, index) => {
      const label = cloneTemplate("class");
      Object.assign(label.querySelector("input"), { value: index + 1, checked: index === 0 });
      label.querySelector("i").style.background = `rgb(${colour})`;
      label.append(name);
      return label;
    });
    this.toolbar.querySelector("#palette").append(...labels);
    const search = this.toolbar.querySelector("#find-class");
    search.hidden = labels.length <= 16;
    search.addEventListener("input", () => {
      const query = search.value.trim().toLowerCase();
      this.classes.forEach(({ name }, index) => (labels[index].hidden = !name.toLowerCase().includes(query)));
    });
  }

  /** Return a test of whether a point is under the brush between `from` and `to`. The brush is round on screen. */
  createStrokeTest(from, to) {
    const aspect = this.canvas.clientWidth / this.canvas.clientHeight;
    const radius = this.toolbar.querySelector("#brush").valueAsNumber / 2;
    const [strokeX, strokeY] = [(to.x - from.x) * aspect, to.y - from.y];
    return (x, y) => {
      const [offsetX, offsetY] = [(x - from.x) * aspect, y - from.y];
      const fraction = Math.min(Math.max((offsetX * strokeX + offsetY * strokeY) / (strokeX ** 2 + strokeY ** 2 || 1), 0), 1);
      return (offsetX - fraction * strokeX) ** 2 + (offsetY - fraction * strokeY) ** 2 <= radius ** 2;
    };
  }

  fillCells(classNumber, isInside) {
    const { cells, size } = this;
    for (let index = 0; index < cells.length; index++) {
      if (isInside(((index % size) + 0.5) / size, (Math.floor(index / size) + 0.5) / size)) cells[index] = classNumber;
    }
    this.renderCells();
  }

  renderCells() {
    const image = new ImageData(this.size, this.size);
    const colours = [[0, 0, 0, 0], ...this.classes.map(({ colour }) => [...colour, 255])];
    this.cells.forEach((classNumber, index) => image.data.set(colours[classNumber], index * 4));
    this.canvas.getContext("2d").putImageData(image, 0, 0);
    this.canvas.classList.toggle("painted", this.cells.some(Boolean));
  }
}
