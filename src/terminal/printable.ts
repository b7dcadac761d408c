import { stringify } from 'lossless-json';

/** Escapes control characters and those that reorder a line, so that untrusted text cannot act on a terminal. */
export function printable(text: string): string {
  return text.replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (character) => {
    const code = character.codePointAt(0) ?? 0;
    return code < 0x80 ? `\\x${code.toString(16).padStart(2, '0')}` : `\\u{${code.toString(16)}}`;
  });
}

/** JSON that is safe on a terminal too: `JSON.stringify` leaves DEL and the C1 controls as they are. */
export function printableJson(value: unknown, indent?: number): string {
  // A fork's 64-bit numbers must come out digit for digit.
  return escapeControls(stringify(value, null, indent) ?? 'null');
}

/** Takes and gives JSON text. */
export function escapeControls(json: string): string {
  return json.replace(
    /[\x7f-\x9f\u200e\u200f\u2028-\u202e\u2066-\u2069]/g,
    (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, '0')}`,
  );
}
