import { crashMatrix } from './matrix.js';

await crashMatrix('codis semi-async');
