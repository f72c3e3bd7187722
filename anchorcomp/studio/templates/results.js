// Displays batches of images, with the requested and the measured composition as overlays.

export const getElement = (id) => document.getElementById(id);
export const cloneTemplate = (id) => getElement(id).content.firstElementChild.cloneNode(true);
const createPolygonPath = (points) => `M${points.join("L")}Z`;

/** Return how much lower than the frame's centre `tilt`, in degrees, puts the horizon at `x`. */
export const computeTiltOffset = (x, tilt, aspect) => Math.tan((tilt * Math.PI) / 180) * aspect * (x - 0.5);

function createLinePath(y, tilt, aspect) {
  if (y === null) return "";
  return tilt ? `M0 ${y + computeTiltOffset(0, tilt, aspect)}L1 ${y + computeTiltOffset(1, tilt, aspect)}` : `M0 ${y}H1`;
}

/** Return an SVG path through `heights`, which are at column centres, with a gap where one is null. */
export function createSkylinePath(heights, tilt = 0, aspect = 1) {
  const createSegment = (y, column) => {
    const x = (column + 0.5) / heights.length;
    return `${(heights[column - 1] ?? null) === null ? "M" : "L"}${x} ${y + computeTiltOffset(x, tilt, aspect)}`;
  };
  return heights.map((y, column) => (y === null ? "" : createSegment(y, column))).join("");
}

function createBoxPath(box) {
  if (!box) return "";
  const { x, y, width, height } = box;
  return `M${x - width / 2} ${y - height / 2}h${width}v${height}h${-width}Z`;
}

/** Return a text for each measured part, with whether it is a warning. */
function describeMeasurements(batch, image) {
  const parts = [];
  if (batch.horizon !== null && image.measured === null) parts.push(["no horizon detected", true]);
  else if (batch.horizon !== null) {
    parts.push([`measured ${image.measured.toFixed(3)}, error ${Math.abs(image.measured - batch.horizon).toFixed(3)}`, false]);
    if (batch.tilt && image.tilt !== null) parts.push([`tilt ${image.tilt.toFixed(1)}°`, false]);
    if (batch.exact && !image.is_exact) parts.push(["no exact crop found", true]);
  }
  if (image.is_subject_missing) parts.push(["no subject detected", true]);
  if (image.centre_error !== null) parts.push([`subject error ${image.centre_error.toFixed(3)}`, false]);
  if (image.iou !== null) parts.push([`layout IoU ${image.iou.toFixed(2)}`, false]);
  return parts;
}

function describeReplacedSeeds(seeds) {
  if (seeds.length === 1) return `Seed ${seeds[0]} has no exact crop, so a later seed replaces it.`;
  return seeds.length ? `Seeds ${seeds.join(", ")} have no exact crop, so later seeds replace them.` : "";
}

function createFigure(batch, image, { selectSeed, reuseImage }) {
  const figure = cloneTemplate("image");
  const findChild = (selector) => figure.querySelector(selector);
  const aspect = batch.size[0] / batch.size[1];
  const hasHorizon = batch.horizon !== null;
  Object.assign(findChild("img"), { src: image.url, alt: batch.prompt });
  const paths = {
    requested: createLinePath(batch.horizon, batch.tilt, aspect) + createBoxPath(batch.subject),
    borders: batch.borders.map(createPolygonPath).join("") + createSkylinePath(batch.outline ?? [], batch.tilt, aspect),
    measured: (hasHorizon ? createLinePath(image.measured, batch.tilt && image.tilt, aspect) : "") + createBoxPath(image.subject),
    skyline: (hasHorizon ? createSkylinePath(image.skyline) : "") + image.borders.map(createPolygonPath).join(""),
  };
  for (const [name, path] of Object.entries(paths)) findChild(`path.${name}`).setAttribute("d", path);
  const parts = describeMeasurements(batch, image);
  findChild(".measurement").textContent = parts.map(([text]) => text).join("; ");
  findChild(".measurement").classList.toggle("warning", parts.some(([, isWarning]) => isWarning));
  findChild(".reuse").addEventListener("click", () => reuseImage(image.name));
  findChild(".seed").textContent = `seed ${image.seed}`;
  findChild(".seed").addEventListener("click", () => selectSeed(image.seed));
  const slug = batch.prompt.toLowerCase().match(/[\p{L}\p{N}]+/gu)?.join("-").slice(0, 40) ?? "image";
  Object.assign(findChild("a"), { href: image.url, download: `${slug}-${image.seed}.png` });
  return figure;
}

/** Add `batch` above the earlier ones, or update it, and return its element. `actions` handle its buttons. */
export function showBatch(batch, actions) {
  const article = getElement(batch.id) ?? Object.assign(cloneTemplate("batch"), { id: batch.id });
  const [width, height] = batch.size;
  const hasHorizon = batch.horizon !== null;
  article.style.setProperty("--ratio", width / height);
  article.querySelector("h3").textContent = batch.prompt.trim() || "No prompt";
  article.querySelector(".muted").textContent = [
    hasHorizon && `requested ${batch.horizon.toFixed(3)}`,
    batch.tilt && `tilt ${batch.tilt}°`,
    batch.exact && "exact",
    `${width} × ${height}`,
    batch.is_ranked && "nearest first",
  ].filter(Boolean).join(" · ");
  article.querySelector(".replaced-seeds").textContent = describeReplacedSeeds(batch.replaced_seeds);
  const figures = batch.images.map((image) => getElement(image.name) ?? Object.assign(createFigure(batch, image, actions), { id: image.name }));
  article.querySelector(".images").replaceChildren(...figures);
  getElement("empty").hidden = true;
  if (!article.isConnected) getElement("batches").prepend(article);
  return article;
}
