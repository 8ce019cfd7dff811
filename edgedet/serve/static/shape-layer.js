// Draws lines and zones over a picture, with their names and the arrow that shows `in`.

import { element, svgElement } from "./dom.js";
import { centre, clamp, inDirection, isSame, shapesOf } from "./shapes.js";

const ARROW = "M0 -3H14V-8L26 0L14 8V3H0Z";
const ARROW_LABEL_DISTANCE = 38;
const LABEL_MARGIN = 16; // Keeps a label's middle this far inside the picture.

export class ShapeLayer {
  #stage;
  #drawn = "";

  constructor(stage) {
    this.#stage = stage;
  }

  /** Draws the camera's shapes. `draft`, if any, is being edited, and replaces its stored form. */
  draw(camera, draft) {
    const scale = camera.width ? this.#stage.clientWidth / camera.width : 0;
    const stored = shapesOf(camera).filter((shape) => !isSame(shape, draft));
    const shapes = [...stored, ...(draft ? [draft] : [])].map((shape) => ({
      kind: shape.kind,
      name: shape.name,
      points: shape.points.map(([x, y]) => [x * scale, y * scale]),
      classes: [shape.kind, shape === draft ? "selected" : "", shape.problem ? "faulty" : ""].join(" "),
    }));
    const drawn = JSON.stringify(shapes);
    if (drawn === this.#drawn) return;
    this.#drawn = drawn;

    const visible = shapes.filter(({ points }) => scale && points.length >= 2);
    this.#stage.querySelector(".shapes").replaceChildren(...visible.map(outline));
    const labels = visible.filter(({ name }) => name !== null).map((shape) => this.#label(shape));
    this.#stage.querySelector(".labels").replaceChildren(...labels);
  }

  #label({ kind, name, points, classes }) {
    const { clientWidth: width, clientHeight: height } = this.#stage;
    // A line's name is near its start, and a zone's near its top, clear of the arrows.
    const [x, y] =
      kind === "line"
        ? centre([...Array(5).fill(points[0]), points[1]])
        : [centre(points)[0], Math.min(...points.map((point) => point[1])) + LABEL_MARGIN];
    const label = element("span", { class: classes }, name);
    label.style.setProperty("--x", `${clamp(x, 0, width)}px`);
    label.style.setProperty("--room", `${width}px`);
    label.style.top = `${clamp(y, LABEL_MARGIN, height - LABEL_MARGIN)}px`;
    return label;
  }
}

function outline({ kind, points, classes }) {
  const group = svgElement(
    "g",
    { class: classes },
    svgElement("polygon", { class: "halo", points: points.join(" ") }),
    svgElement("polygon", { class: "edge", points: points.join(" ") }),
  );
  if (kind === "line") {
    const [x, y] = centre(points);
    const [dx, dy] = inDirection(points);
    const label = { x: x + dx * ARROW_LABEL_DISTANCE, y: y + dy * ARROW_LABEL_DISTANCE };
    const transform = `matrix(${dx} ${dy} ${-dy} ${dx} ${x} ${y})`;
    group.append(svgElement("path", { d: ARROW, transform }), svgElement("text", label, "in"));
  }
  return group;
}
