import { expect, test } from 'vitest';
import { parseToml } from '../../src/plan/formats/toml.js';

test.for([
  ['a = 1\r\nb =\u00a0"x"\r\n', 'line 2, column 4: U+00A0 is invisible'],
  ['\u200ba = 1\n', 'line 1, column 1: U+200B is invisible'],
  ['a = “x”\n', 'U+201C (“) is a curly quote; type a plain "'],
  ['a = "x”\n', 'U+201D (”) is a curly quote'],
  ['a = ["x"，"y"] # “\n', 'U+FF0C (，) is a full-width character; type a plain ,'],
  ['```toml\na = 1\n```\n', 'the fence of a Markdown block'],
  ['a ＝ 1\n', 'U+FF1D'],
  ['a = "x"\rb = 2\r', 'the line ends with CR alone'],
])('names the character that cannot be seen in %j', async ([text, cause]) => {
  await expect(parseToml(text, 'file')).rejects.toThrow(cause);
});
