export default{render({el}){el.textContent="nbflight"}};
