import { crashMatrix } from './matrix.js';

await crashMatrix('stock');
