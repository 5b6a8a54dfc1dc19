// Reads image files into data URLs, which are all that the server takes.

import { element } from "./dom.js";

const SERVER_TYPES = ["image/jpeg", "image/png", "image/webp", "image/gif"];
const LONGEST_SIDE = 2048; // pixels; every later message sends the image again
const MOST_BYTES = 2 << 20;

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

// Rejects whatever the browser cannot decode.
export async function readImage(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  if (scale === 1 && file.size <= MOST_BYTES && SERVER_TYPES.includes(file.type)) {
    return { name: file.name, url: await dataUrl(file) };
  }
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = element("canvas", { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height); // JPEG has no transparency
  context.drawImage(bitmap, 0, 0, width, height);
  return { name: file.name, url: canvas.toDataURL("image/jpeg", 0.9) };
}

export const thumbnail = ({ name, url }) => element("img", { src: url, alt: name, title: name });
