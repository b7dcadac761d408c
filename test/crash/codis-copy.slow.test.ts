import { crashMatrix } from './matrix.js';

await crashMatrix('codis copy');
