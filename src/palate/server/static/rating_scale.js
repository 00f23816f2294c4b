// A model's rating scale: the value of each star, formatting, and conversion from an earlier scale.

const STAR_NUMBERS = [1, 2, 3, 4, 5];
// Scales whose ends differ by at most this fraction of the range give a rating the same meaning.
const MAX_EQUIVALENT_SHIFT = 0.25;

// A model's ratings are float32, so 0.1 arrives as 0.10000000149.
export const formatRating = (rating) => String(Number(rating.toPrecision(6)));

export class RatingScale {
  #decimals;

  constructor([min, max]) {
    this.min = min;
    this.max = max;
    const range = max - min;
    this.#decimals = Math.max(0, Math.min(6, Math.ceil(1.5 - Math.log10(range || 1))));
    const startsNearZero = min >= 0 && min <= 1;
    this.isFiveStar = startsNearZero && max === 5;
    if (startsNearZero && (max === 5 || max === 10)) {
      this.starValues = STAR_NUMBERS.map((star) => (star * max) / 5);
      this.halfStarValue = min <= max / 10 ? max / 10 : 0;
      return;
    }
    const hasIntegerSteps = range >= 4 && Number.isInteger(min) && Number.isInteger(max);
    const roundValue = (value) => (hasIntegerSteps ? Math.round(value) : Number(formatRating(value)));
    this.starValues = STAR_NUMBERS.map((star) => this.#clamp(roundValue(min + ((star - 1) * range) / 4)));
    this.halfStarValue = 0;
  }

  toString() {
    return `${formatRating(this.min)} to ${formatRating(this.max)}`;
  }

  formatPrediction(value, extraDecimals = 0) {
    return value.toFixed(this.#decimals + extraDecimals);
  }

  formatWithUnit(rating) {
    return this.isFiveStar ? `${formatRating(rating)}★` : `${formatRating(rating)} of ${formatRating(this.max)}`;
  }

  // Rounds to the nearest half star.
  convertToStars(rating) {
    if (this.starValues.includes(rating)) return this.starValues.lastIndexOf(rating) + 1;
    const pointsPerStar = (this.starValues[4] - this.starValues[0]) / 4 || 1;
    return Math.round(2 * (1 + (rating - this.starValues[0]) / pointsPerStar)) / 2;
  }

  // A rating keeps its value if the scale has changed a little, as from 1-5 to 0.5-5, and else is mapped linearly.
  convertRating(rating, [sourceMin, sourceMax]) {
    const sourceRange = sourceMax - sourceMin;
    const shift = Math.max(Math.abs(this.min - sourceMin), Math.abs(this.max - sourceMax));
    if (sourceRange === 0 || shift <= MAX_EQUIVALENT_SHIFT * sourceRange) return this.#clamp(rating);
    const mappedRating = this.min + ((rating - sourceMin) * (this.max - this.min)) / sourceRange;
    return this.#clamp(Number(this.formatPrediction(mappedRating)));
  }

  #clamp(rating) {
    return Math.min(this.max, Math.max(this.min, rating));
  }
}
