// The controls that the adapter was trained for, and their conversion to and from a state or a request.

import { Subject } from "./frame.js";
import { Horizon } from "./horizon.js";
import { LayoutEditor } from "./paint.js";
import { Reference } from "./reference.js";
import { getElement } from "./results.js";

const getValueProperty = (input) => (input.type === "checkbox" ? "checked" : "value");

export class Controls {
  constructor(adapter) {
    const hasControl = (control) => adapter.controls.includes(control);
    for (const element of document.querySelectorAll("[data-needs]")) if (!hasControl(element.dataset.needs)) element.remove();
    const [frame, fields] = [getElement("frame"), getElement("request").elements];
    Object.assign(this, { adapter, frame, fields, inputs: [...fields].filter(({ name }) => name && name !== "shape") });
    this.shapes = [...adapter.shapes];
    fields.shape.append(...this.shapes.map(() => new Option()));
    const getAspect = () => this.size[0] / this.size[1];
    if (hasControl("horizon")) this.horizon = new Horizon(frame, getAspect, adapter);
    if (hasControl("horizon")) this.reference = new Reference(this.horizon, () => this.size, adapter);
    if (hasControl("subject")) this.subject = new Subject(frame, ...["subject", "subject-readout", "use-subject"].map(getElement));
    if (hasControl("layout")) this.layout = new LayoutEditor(getElement("layout"), getElement("compose"), adapter.classes, adapter.layout_size);

    getElement("count-name").textContent = hasControl("measurement") ? "Best of" : "Images";
    fields.count.max = adapter.max_image_count;
    for (const field of [fields.prompt, fields.negative_prompt].filter(Boolean)) field.maxLength = adapter.max_prompt_length;
    for (const field of [fields.shape, fields.scale]) field.addEventListener("change", () => this.applySize());
    this.exactValues = {}; // of sliders, which would round a default or a result's value to their step
    for (const slider of this.inputs.filter(({ type }) => type === "range")) {
      slider.addEventListener("input", () => this.setField(slider, slider.value));
    }
    this.setFields(adapter.defaults);
  }

  get size() {
    return this.scaleSize(this.shapes[this.fields.shape.selectedIndex].size);
  }

  scaleSize(size, scale = this.fields.scale.value) {
    return size.map((side) => Math.round(side * scale));
  }

  applySize() {
    this.shapes.forEach(({ name, size }, index) => (this.fields.shape[index].text = `${name} (${this.scaleSize(size).join(" × ")})`));
    this.frame?.style.setProperty("--ratio", this.size[0] / this.size[1]);
    this.horizon?.renderFrame();
    this.reference?.refreshCrop();
  }

  /** Select the shape and scale that give `size`. A size from elsewhere becomes one more shape. */
  selectSize(size) {
    const { shape, scale } = this.fields;
    for (const { value } of scale) {
      const index = this.shapes.findIndex((entry) => String(this.scaleSize(entry.size, value)) === String(size));
      if (index >= 0) return ([shape.selectedIndex, scale.value] = [index, value]);
    }
    this.shapes.push({ name: "Custom", size });
    shape.append(new Option());
    this.selectSize(size);
  }

  setField(input, value) {
    if (input.type === "range") {
      input.max = Math.max(input.max, value);
      input.nextElementSibling.value = this.exactValues[input.name] = value;
    }
    input[getValueProperty(input)] = value;
  }

  /** Return the form's values, with `size` in place of the shape and scale. */
  getFields() {
    const entries = this.inputs.map((input) => [input.name, this.exactValues[input.name] ?? input[getValueProperty(input)]]);
    const { scale, ...values } = Object.fromEntries(entries);
    return { ...values, size: this.size };
  }

  setFields(values) {
    for (const input of this.inputs) if (input.name in values) this.setField(input, values[input.name]);
    if (values.size) this.selectSize(values.size);
    this.applySize();
  }

  getComposition() {
    const { horizon, reference, subject, layout } = this;
    return {
      horizon: horizon?.value,
      tilt: horizon?.tilt,
      offsets: horizon?.offsets,
      photo: reference?.photo,
      subject: subject?.value,
      hasSubject: subject?.toggle.checked,
      cells: layout?.value,
    };
  }

  setComposition(state) {
    const { horizon, reference, subject, layout } = this;
    if (horizon) horizon.offsets = state.offsets;
    horizon?.showValue(state.horizon);
    horizon?.setTilt(state.tilt);
    reference?.restorePhoto(state.photo);
    subject?.setValue(state.subject);
    subject?.setEnabled(state.hasSubject);
    layout?.setValue(state.cells);
  }

  /** Apply the server's description of an image. A part that it left to the model keeps its position. */
  loadImage(image) {
    const current = this.getComposition();
    const isDrawn = image.outline && !image.photo && this.adapter.controls.includes("skyline");
    this.setComposition({
      horizon: image.horizon ?? current.horizon,
      tilt: image.tilt,
      offsets: isDrawn ? image.outline.map((y) => y - image.horizon) : null,
      photo: image.photo ? { name: image.photo, fileName: "that image's reference photo", isOverridden: false } : null,
      subject: image.subject ?? current.subject,
      hasSubject: Boolean(image.subject),
      cells: image.cells,
    });
    this.setFields({ ...image, count: 1 });
  }

  readRequest() {
    const { horizon, reference, subject, layout } = this;
    if (layout && !layout.value) throw new Error("Paint a layout first: this adapter follows one.");
    const { size, seed, ...values } = this.getFields();
    return {
      ...values,
      seed: seed === "" ? Math.floor(Math.random() * 1e6) : seed,
      width: size[0],
      height: size[1],
      ...(reference?.value ? { reference: reference.value } : { horizon: horizon?.value, skyline: horizon?.skyline }),
      tilt: horizon?.tilt,
      subject: subject?.toggle.checked ? subject.value : null,
      cells: layout?.value,
    };
  }
}
