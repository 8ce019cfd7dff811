// A camera's frame with its boxes, on one canvas, so that they never drift apart.

const BOX_COLOURS = ["#4ade80", "#f472b6", "#38bdf8", "#fb923c", "#e879f9", "#a3e635", "#fca5a5"];
const LABEL_HEIGHT = 18;
const LABEL_PADDING = 5;
const MIN_LABELLED_WIDTH = 340; // In a smaller picture, labels would hide the objects.

function colourOf(className) {
  const sum = [...className].reduce((total, letter) => total + letter.codePointAt(0), 0);
  return BOX_COLOURS[sum % BOX_COLOURS.length];
}

function drawLabel(context, text, left, boxTop, pictureWidth) {
  const width = context.measureText(text).width + 2 * LABEL_PADDING;
  const x = Math.max(0, Math.min(left - 1, pictureWidth - width));
  const y = Math.max(0, boxTop - LABEL_HEIGHT);
  context.fillStyle = context.strokeStyle;
  context.fillRect(x, y, width, LABEL_HEIGHT);
  context.fillStyle = "#0b1015";
  context.fillText(text, x + LABEL_PADDING, y + LABEL_HEIGHT / 2 + 1);
}

export class Picture {
  #canvas;
  #frame = null;
  #bitmap = null;

  constructor(canvas) {
    this.#canvas = canvas;
  }

  /** `frame` is a live picture's JSON, and `jpeg` its Blob. */
  async show(frame, jpeg) {
    const bitmap = await createImageBitmap(jpeg);
    this.#bitmap?.close();
    this.#bitmap = bitmap;
    this.#frame = frame;
    this.draw();
  }

  /** Draws the newest frame at the canvas's size on the screen. */
  draw() {
    const canvas = this.#canvas;
    const { clientWidth: width, clientHeight: height } = canvas;
    if (!this.#bitmap || !width) return;
    const pixelWidth = Math.round(width * devicePixelRatio);
    const pixelHeight = Math.round(height * devicePixelRatio);
    if (canvas.width !== pixelWidth || canvas.height !== pixelHeight) {
      canvas.width = pixelWidth;
      canvas.height = pixelHeight;
    }
    const context = canvas.getContext("2d", { alpha: false });
    context.setTransform(pixelWidth / width, 0, 0, pixelHeight / height, 0, 0);
    context.drawImage(this.#bitmap, 0, 0, width, height);
    context.font = "600 12px system-ui, sans-serif";
    context.textBaseline = "middle";
    context.lineJoin = context.lineCap = "round";
    context.lineWidth = 2;

    const scale = width / this.#frame.width;
    for (const { box, class: className, score, id, trail } of this.#frame.boxes) {
      const [left, top, right, bottom] = box.map((value) => value * scale);
      context.strokeStyle = colourOf(className);
      context.strokeRect(left, top, right - left, bottom - top);
      context.beginPath();
      for (const [x, y] of trail) context.lineTo(x * scale, y * scale);
      context.stroke();
      if (width < MIN_LABELLED_WIDTH) continue;
      const track = id === null ? "" : ` #${id}`;
      drawLabel(context, `${className}${track}  ${Math.round(100 * score)}%`, left, top, width);
    }
  }
}
