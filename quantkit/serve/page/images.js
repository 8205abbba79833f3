// Images are kept as blobs, and sent as they are.
import { element } from "./dom.js";

const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif", "image/bmp"];
const MOST_MIB = 32; // in base64, well within the server's usual limit

export async function imageOf(file) {
  if (!TYPES.includes(file.type)) throw new Error(`${file.name} is not a JPEG, PNG, WebP, GIF or BMP image. Convert it to one.`);
  if (file.size > MOST_MIB << 20) throw new Error(`${file.name} is over ${MOST_MIB} MiB. Use a smaller copy.`);
  try {
    const blob = new Blob([await file.arrayBuffer()], { type: file.type }); // the file itself may change or go
    (await createImageBitmap(blob)).close();
    return { name: file.name, blob };
  } catch {
    throw new Error(`${file.name} cannot be read as an image. It may be damaged: try another copy.`);
  }
}

export function picture({ name, blob }) {
  const src = URL.createObjectURL(blob);
  const release = () => URL.revokeObjectURL(src);
  return element("img", { src, alt: name, onload: release, onerror: release });
}

export function imagePart({ name, blob }) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ type: "image_url", image_url: { url: reader.result } });
    reader.onerror = () => reject(new Error(`The browser has lost the image ${name}. Add it to a new chat.`));
    reader.readAsDataURL(blob);
  });
}
