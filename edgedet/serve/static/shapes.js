// Lines and zones as data, and their geometry. A point is [x, y], with y downwards.

/** A camera's lines and zones in one list, each with its `kind`. */
export function shapesOf({ lines, zones }) {
  return [
    ...lines.map((line) => ({ ...line, kind: "line" })),
    ...zones.map((zone) => ({ ...zone, kind: "zone" })),
  ];
}

export const isSame = (a, b) => a?.kind === b?.kind && a?.name === b?.name;
export const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
export const distance = ([ax, ay], [bx, by]) => Math.hypot(bx - ax, by - ay);

export function centre(points) {
  const mean = (axis) => points.reduce((sum, point) => sum + point[axis], 0) / points.length;
  return [mean(0), mean(1)];
}

/** The unit vector of `in`: to the right, for one who faces from the first point to the second. */
export function inDirection([start, end]) {
  const length = distance(start, end) || 1;
  return [(start[1] - end[1]) / length, (end[0] - start[0]) / length];
}

/** A zone's edges, as pairs of points. */
export const edges = (points) => points.map((point, i) => [point, points[(i + 1) % points.length]]);

export function distanceToSegment(point, [[ax, ay], [bx, by]]) {
  const [dx, dy] = [bx - ax, by - ay];
  const along = ((point[0] - ax) * dx + (point[1] - ay) * dy) / (dx * dx + dy * dy || 1);
  const share = clamp(along, 0, 1);
  return distance(point, [ax + share * dx, ay + share * dy]);
}

/** Whether a point is inside a zone: a ray from it then crosses an odd number of edges. */
function isInside([x, y], points) {
  const crossed = edges(points).filter(
    ([[ax, ay], [bx, by]]) => ay > y !== by > y && x < ax + ((y - ay) * (bx - ax)) / (by - ay),
  );
  return crossed.length % 2 === 1;
}

/** The shape at a point: one with an edge within `reach`, or else a zone around it. */
export function shapeAt(shapes, point, reach) {
  const isNear = (edge) => distanceToSegment(point, edge) <= reach;
  return (
    shapes.find(({ points }) => edges(points).some(isNear)) ??
    shapes.find(({ kind, points }) => kind === "zone" && isInside(point, points))
  );
}

/** Moves all points by whole pixels, as far as they stay inside the frame. */
export function shifted(points, offset, { width, height }) {
  const [dx, dy] = [width, height].map((size, axis) => {
    const values = points.map((point) => point[axis]);
    return clamp(Math.round(offset[axis]), -Math.min(...values), size - Math.max(...values));
  });
  return points.map(([x, y]) => [x + dx, y + dy]);
}
