// A dropped reference photo. Images follow its horizon and skyline until the user moves the horizon.

import { getJson, postFile } from "./api.js";
import { getElement } from "./results.js";

const PHOTO_ELEMENTS = ["backdrop", "photo", "remove-photo"];

export class Reference {
  /** `getSize` returns the frame's current width and height. */
  constructor(horizon, getSize, adapter) {
    Object.assign(this, { horizon, getSize, adapter, defaultNote: getElement("reference-note").textContent });
    this.photo = null; // its name on the server, its file name, and whether the user has overridden it
    this.value = null; // that name, while images follow the photo
    this.pending = Promise.resolve(); // updates run one at a time, in the order of the user's actions
    getElement("choose-photo").addEventListener("click", () => getElement("file").click());
    getElement("remove-photo").addEventListener("click", () => this.queueUpdate(() => this.removePhoto()));
    getElement("file").addEventListener("change", ({ target }) => {
      this.uploadFile(target.files[0]);
      target.value = "";
    });
    horizon.onChange = () => {
      if (!this.photo) return;
      this.photo = { ...this.photo, isOverridden: true };
      this.showOverride();
    };
  }

  /** Run `update` after the earlier ones. A failure keeps the current photo. */
  queueUpdate(update, fileName) {
    this.pending = this.pending.then(update).catch((error) => {
      const current = this.photo ? ` Keeping ${this.photo.fileName}.` : "";
      this.showNote(`Cannot use ${fileName ?? "the reference photo"}. ${error.message}${current}`, true);
    });
  }

  uploadFile(file) {
    if (!file) return;
    this.showNote(`Reading ${file.name}…`);
    this.queueUpdate(async () => {
      const name = await postFile("references", file, this.adapter.max_megabytes);
      await this.loadCrop({ name, fileName: file.name, isOverridden: false }, true);
    }, file.name);
  }

  /** Detect the skyline again, in the crop with the frame's current aspect ratio. */
  refreshCrop() {
    this.queueUpdate(() => this.photo && this.loadCrop(this.photo));
  }

  /** Apply an earlier value of `this.photo`, which may be null. */
  restorePhoto(photo) {
    this.queueUpdate(() => {
      if (JSON.stringify(photo) === JSON.stringify(this.photo)) return;
      this.removePhoto();
      return photo && this.loadCrop(photo);
    }, photo?.fileName);
  }

  async loadCrop(photo, isUpload = false) {
    const [width, height] = this.getSize();
    const crop = await getJson(`references/${photo.name}?width=${width}&height=${height}`);
    if (isUpload && crop.horizon === null && this.value) throw new Error("No horizon was detected in it.");
    this.photo = photo;
    getElement("backdrop").src = crop.photo;
    getElement("photo").src = crop.preview;
    for (const id of PHOTO_ELEMENTS) getElement(id).hidden = false;
    if (photo.isOverridden) return this.showOverride();
    if (crop.horizon === null) {
      this.followPhoto(null);
      return this.showNote(`No horizon was detected in this crop of ${photo.fileName}. Set it yourself, or try another photo or shape.`, true);
    }
    this.horizon.showValue(crop.horizon);
    const hasSkyline = this.adapter.controls.includes("skyline");
    this.followPhoto(photo.name, hasSkyline ? crop.skyline : null);
    this.showNote(`Following ${photo.fileName}: horizon ${crop.horizon.toFixed(3)}${hasSkyline ? " and its skyline" : ""}. The dimmed part is cropped.`);
  }

  removePhoto() {
    this.photo = null;
    this.followPhoto(null);
    for (const id of PHOTO_ELEMENTS) getElement(id).hidden = true;
    this.showNote(this.defaultNote);
  }

  followPhoto(name, skyline = null) {
    this.value = name;
    this.horizon.showPhotoSkyline(skyline);
  }

  showOverride() {
    this.followPhoto(null);
    this.showNote("You changed the horizon, so the photo is no longer followed.");
  }

  showNote(text, isWarning = false) {
    getElement("reference-note").textContent = text;
    getElement("reference-note").classList.toggle("warning", isWarning);
  }
}
