// A small plot of one series, from zero to its peak, with its latest value.
import { element, svgElement } from "./dom.js";

// The stretches of points that have a value.
function runsOf(points) {
  const runs = [[]];
  for (const point of points) {
    if (Number.isFinite(point.y)) runs.at(-1).push(point);
    else runs.push([]);
  }
  return runs.filter((run) => run.length > 0);
}

export class Plot {
  #format;
  #value = element("span", "value", "–");
  #scale = element("span", "scale");
  #area = svgElement("path", { class: "area" });
  #line = svgElement("path", { class: "line" });
  #dots = svgElement("path", { class: "dots" });

  // `kind` is a class that gives the colour, and `format` writes a value with its unit.
  constructor({ title, kind, format }) {
    this.#format = format;
    const frame = { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true };
    const picture = svgElement("svg", frame);
    picture.append(this.#area, this.#line, this.#dots);
    const caption = element("figcaption", "", title, this.#scale, this.#value);
    this.element = element("figure", `plot ${kind}`, caption, picture);
  }

  // Draws points {x, y} between `left` and `right`. A y of NaN leaves a gap.
  draw(points, left, right) {
    const runs = runsOf(points);
    const values = runs.flat().map((point) => point.y);
    const peak = values.reduce((a, b) => Math.max(a, b), 0);
    const top = peak || 1;
    const place = (x, y) => `${(100 * (x - left)) / (right - left)},${100 - (100 * y) / top}`;
    const trace = (run) => run.map(({ x, y }) => place(x, y)).join(" ");
    const fill = (run) => `M${place(run[0].x, 0)} ${trace(run)} ${place(run.at(-1).x, 0)}`;
    const lone = runs.filter((run) => run.length === 1);
    this.#line.setAttribute("d", runs.map((run) => `M${trace(run)}`).join(""));
    this.#area.setAttribute("d", runs.map(fill).join(""));
    this.#dots.setAttribute("d", lone.map((run) => `M${trace(run)}h0`).join(""));
    this.#scale.textContent = peak > 0 ? `peak ${this.#format(peak)}` : "";
    this.#value.textContent = values.length > 0 ? this.#format(values.at(-1)) : "–";
  }
}
